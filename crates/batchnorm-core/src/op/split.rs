//! A training pass taken apart, so that what its first step measures can be merged with more.

use super::validate::takes;
use super::{Op, Saved};
use crate::activation::Activation;
use crate::error::{Invalid, Reason, Result};
use crate::types::{Access, Arg, Device, Element, GradSums, Mergeable, Pass};
use crate::with_element;

/// A host [`Op::forward`] or [`Op::backward`], with all its options, as two steps.
///
/// Run [`first`](Self::first), then [`second`](Self::second), then call [`finish`](Self::finish).
/// The first step writes none of the op's outputs. What a split forward call
/// [saves](Op::save) is for a split backward call.
#[derive(Debug)]
pub struct Split<'a, R> {
    whole: Op<'a>,
    own: Vec<R>,
}

impl<'a, R: Mergeable> Split<'a, R> {
    /// Takes `whole` apart. Its steps are validated when they are run, like any op.
    pub fn new(mut whole: Op<'a>) -> Result<Self> {
        if whole.pass != R::PASS {
            return Err(Invalid::Pass { expected: R::PASS, actual: whole.pass }.into());
        }
        if whole.x.device() != Device::Host {
            return Err(Reason::Device(whole.x.device()).from_backend("a split pass"));
        }
        // Some arguments go to neither step, and so would escape their checks.
        whole.check_given()?;
        if R::PASS == Pass::Backward {
            let why = "backward is synchronised only if forward was, and saved into a `Saved`";
            let moments = whole.saved.and_then(Saved::moments);
            let moments = moments.ok_or(Invalid::Missing { arg: Arg::Moments, why })?;
            whole.bind(Arg::Moments, moments.into(), Access::Read);
        } else if whole.buffers[Arg::Saved as usize].is_some() {
            let why = "a synchronised call saves into a `Saved`, and not into lent memory";
            return Err(Invalid::Missing { arg: Arg::Saved, why }.into());
        }
        Ok(Self { own: crate::try_zeros(whole.x.layout().channels())?, whole })
    }

    /// The step that fills [`Self::own`].
    pub fn first(&mut self) -> Op<'_> {
        let [pass, _] = R::STEPS;
        let mut op =
            self.whole.step(pass, |arg, access| access == Access::Read && takes(pass, arg, access));
        (op.in_place, op.update) = (false, None);
        if pass == Pass::Moments {
            op.activation = Activation::Identity;
        }
        op.bind(R::ARG, crate::BufferMut::from(&mut self.own).0, Access::Write);
        op
    }

    /// This call's own entry of each channel.
    pub fn own(&self) -> &[R] {
        &self.own
    }

    /// The step that writes the tensors and the running statistics, from `merged` entries. Forward
    /// saves those.
    pub fn second<'s>(&'s mut self, merged: &'s [R]) -> Op<'s> {
        let is_left = |arg| match arg {
            Arg::Saved => true,
            Arg::DScale | Arg::DShift => R::PASS == Pass::Backward,
            _ => false,
        };
        let mut op = self.whole.step(R::STEPS[1], |arg, _| !is_left(arg));
        op.bind(R::ARG, merged.into(), Access::Read);
        op.saves_into = self.whole.saves_into.as_deref_mut();
        op.records_into = self.whole.records_into.as_deref_mut();
        op
    }

    /// Ends the pass. Backward gives `dscale` and `dshift`, from its own values alone.
    pub fn finish(self) {
        if R::PASS == Pass::Backward {
            let sums = bytemuck::cast_slice::<R, GradSums>(&self.own).iter();
            self.whole.store_gradient(Arg::DScale, sums.clone().map(|sums| sums.dscale));
            self.whole.store_gradient(Arg::DShift, sums.map(|sums| sums.dshift));
        }
    }
}

impl<'a> Op<'a> {
    /// Another pass on some of this op's arguments. The caller sees to it that this op is not used
    /// meanwhile.
    fn step(&self, pass: Pass, keeps: impl Fn(Arg, Access) -> bool) -> Op<'a> {
        let mut op = Op { pass, saves_into: None, records_into: None, ..*self };
        for (arg, _) in self.accesses.iter().filter(|&(arg, access)| !keeps(arg, access)) {
            op.accesses.remove(arg);
            op.buffers[arg as usize] = None;
        }
        op
    }

    fn store_gradient(&self, arg: Arg, sums: impl Iterator<Item = f64>) {
        let Some(buffer) = self.buffers[arg as usize] else { return };
        let accumulates = self.accesses.get(arg) == Some(Access::Accumulate);
        with_element!(self.dtype().param(), P => for (channel, sum) in sums.enumerate() {
            // SAFETY: `Split::new` found it to be an aligned host output with a `P` per channel.
            unsafe {
                let place = buffer.address().cast::<P>().cast_mut().add(channel);
                let old = if accumulates { Element::to_f64(*place) } else { 0.0 };
                place.write(Element::from_f64(old + sum));
            }
        });
    }
}
