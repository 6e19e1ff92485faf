//! Synchronised batch norm: one batch that is spread over several ranks.

use batchnorm_core::{Element, GradSums, Layout, Mergeable, Moments, Op, Param, Pass};
use batchnorm_core::{Result, Split, SyncError, View, try_zeros};

use crate::checks::check_channels;
use crate::{BatchNorm, Context, Gradients, Population, Trained};

/// Why a [`Collective`] failed, in its own words.
pub type ExchangeError = Box<dyn std::error::Error + Send + Sync>;

/// The one thing that synchronisation needs from a communication library.
pub trait Collective {
    /// How many ranks there are, this one included.
    fn ranks(&self) -> usize;

    /// Fills `all` with every rank's `own`, in rank order and bit for bit. `own` is equally long on
    /// every rank, and `all` is [`ranks`](Self::ranks) times as long.
    fn all_gather(&self, own: &[f64], all: &mut [f64]) -> Result<(), ExchangeError>;
}

impl<C: Collective + ?Sized> Collective for &C {
    fn ranks(&self) -> usize {
        C::ranks(self)
    }

    fn all_gather(&self, own: &[f64], all: &mut [f64]) -> Result<(), ExchangeError> {
        C::all_gather(self, own, all)
    }
}

/// The first word of a message, which says what its entries are.
#[derive(Clone, Copy)]
enum Subject {
    Forward = 1,
    Backward,
    Population,
    Abandoned,
}

const SAME_CHANNELS: &str = "a call must have as many as the group was connected with";

/// Every message has room for the larger entry. So ranks that are out of step, or cannot say what
/// they were to do, still meet in an exchange of one size.
const WORDS_PER_CHANNEL: usize = size_of::<Moments>() / size_of::<f64>();

/// Ranks that have agreed on a channel count, and normalise their shards as one batch.
///
/// Each pass makes one exchange of `32 × C + 8` bytes a rank. Every rank merges in rank order, and
/// so gets the same bits. Shards may differ in size and be empty. All ranks must make the same calls
/// in the same order; if one cannot, the call is an error on all of them. A call that fails, in the
/// exchange or before it, writes nothing.
///
/// ```
/// use batchnorm::{BatchNorm, Collective, ExchangeError, Layout, SyncGroup};
///
/// /// Stands for two ranks that hold the same shard.
/// struct Twins;
///
/// impl Collective for Twins {
///     fn ranks(&self) -> usize {
///         2
///     }
///
///     fn all_gather(&self, own: &[f64], all: &mut [f64]) -> Result<(), ExchangeError> {
///         all.copy_from_slice(&own.repeat(2));
///         Ok(())
///     }
/// }
///
/// let (group, mut layer) = (SyncGroup::connect(Twins, 1)?, BatchNorm::new(1)?);
/// let (x, layout) = ([1f32, 3.], Layout::channels_first(&[2, 1])?);
/// let trained = layer.train_synchronized(&group, &x, &layout)?;
/// assert_eq!(trained.saved.moments().unwrap()[0].count, 4.);
/// let gradients = layer.backward_synchronized(&group, &x, &[1., 1.], &trained)?;
/// assert_eq!(gradients.dshift, Some(vec![2.]));
/// # Ok::<(), batchnorm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SyncGroup<C> {
    collective: C,
    channels: usize,
}

impl<C: Collective> SyncGroup<C> {
    /// Checks, in one exchange of one word, that every rank has this many channels. Communication
    /// libraries abort or hang on messages of different sizes, so this comes before any is sent.
    /// Layers with the same channel count can share the group.
    pub fn connect(collective: C, channels: usize) -> Result<Self> {
        let counts = gather(&collective, &[channels as f64])?;
        match counts.iter().map(|&count| count as usize).enumerate().find(|it| it.1 != channels) {
            Some((rank, actual)) => {
                Err(SyncError::Channels { rank, expected: channels, actual }.into())
            }
            None => Ok(Self { collective, channels }),
        }
    }

    /// Runs this rank's shard of an [`Op::forward`] or [`Op::backward`], with any of their options,
    /// on the [global context](Context::global). The tensors are in host memory, and what forward
    /// saves goes into a [`Saved`](crate::Saved).
    ///
    /// `y`, `dx`, `dresidual` and the running statistics are those of the joined batch. `dscale` and
    /// `dshift` are this rank's share: add them up over the ranks as you do every other gradient.
    pub fn run(&self, op: Op) -> Result<()> {
        self.run_on(self.or_abandon(Context::global())?, op)
    }

    /// [`Self::run`] on another context.
    pub fn run_on(&self, context: &Context, op: Op) -> Result<()> {
        match op.pass() {
            Pass::Backward => self.run_split::<GradSums>(context, op, Subject::Backward),
            _ => self.run_split::<Moments>(context, op, Subject::Forward),
        }
    }

    /// Takes the place of a call that this rank cannot make, such as one whose views could not be
    /// built. The other ranks get [`SyncError::Abandoned`] and do not wait forever.
    pub fn abandon(&self) -> Result<()> {
        self.send::<Moments>(Subject::Abandoned, &[]).map(drop)
    }

    /// The population of all the ranks' values. It counts this rank's batches, as a layer counts a
    /// synchronised batch once.
    pub fn join(&self, own: &Population) -> Result<Population> {
        self.or_abandon(check_channels(SAME_CHANNELS, self.channels, own.moments().len()))?;
        Ok(own.with_moments(self.merge(Subject::Population, own.moments())?))
    }

    fn run_split<R: Mergeable>(&self, context: &Context, op: Op, subject: Subject) -> Result<()> {
        let measure = || {
            let mut split = Split::<R>::new(op)?;
            check_channels(SAME_CHANNELS, self.channels, split.own().len())?;
            // What would stop the second step must be known while the others can still be told.
            context.plan(&split.second(&try_zeros(self.channels)?))?;
            context.run(split.first())?;
            Ok(split)
        };
        let mut split = self.or_abandon(measure())?;
        let merged = self.merge(subject, split.own())?;
        context.run(split.second(&merged))?;
        split.finish();
        Ok(())
    }

    /// Exchanges one entry per channel, and merges them in rank order.
    fn merge<R: Mergeable>(&self, subject: Subject, own: &[R]) -> Result<Vec<R>> {
        let messages = self.send(subject, own)?;
        let mut merged = try_zeros::<R>(self.channels)?;
        for (rank, message) in messages.chunks(self.message_len()).enumerate() {
            let is_about = |subject: Subject| message[0] == f64::from(subject as u8);
            if is_about(Subject::Abandoned) {
                return Err(SyncError::Abandoned { rank }.into());
            } else if !is_about(subject) {
                return Err(SyncError::OutOfStep { rank }.into());
            }
            let entries = &message[1..][..size_of_val(own) / size_of::<f64>()];
            for (merged, &entry) in merged.iter_mut().zip(bytemuck::cast_slice(entries)) {
                *merged = merged.merge(entry);
            }
        }
        Ok(merged)
    }

    /// Returns every rank's message.
    fn send<R: Mergeable>(&self, subject: Subject, entries: &[R]) -> Result<Vec<f64>> {
        let (mut message, words) = (try_zeros(self.message_len())?, bytemuck::cast_slice(entries));
        message[0] = f64::from(subject as u8);
        message[1..][..words.len()].copy_from_slice(words);
        gather(&self.collective, &message)
    }

    fn message_len(&self) -> usize {
        self.channels.saturating_mul(WORDS_PER_CHANNEL).saturating_add(1)
    }

    /// Lends `call` a way to run its op, and abandons the pass if it fails before it gets there.
    fn lend<T>(
        &self,
        call: impl FnOnce(&mut dyn FnMut(Op) -> Result<()>) -> Result<T>,
    ) -> Result<T> {
        let mut has_run = false;
        let result = call(&mut |op| {
            has_run = true;
            self.run(op)
        });
        if has_run { result } else { self.or_abandon(result) }
    }

    fn or_abandon<T>(&self, result: Result<T>) -> Result<T> {
        // This rank's own error says more than a failure to pass it on.
        result.inspect_err(|_| drop(self.abandon()))
    }
}

fn gather(collective: &impl Collective, own: &[f64]) -> Result<Vec<f64>> {
    let failed = |error: ExchangeError| SyncError::Exchange { message: error.to_string() };
    let ranks = collective.ranks();
    if ranks == 0 {
        return Err(failed("the collective has no ranks".into()).into());
    }
    let mut all = try_zeros(own.len().saturating_mul(ranks))?;
    collective.all_gather(own, &mut all).map_err(failed)?;
    Ok(all)
}

impl<P: Param> BatchNorm<P> {
    /// [`Self::train`] on this rank's shard of the group's batch.
    pub fn train_synchronized<T: Element<Param = P>>(
        &mut self,
        group: &SyncGroup<impl Collective>,
        x: &[T],
        layout: &Layout,
    ) -> Result<Trained<T>> {
        group.lend(|run| self.train_by(run, View::new(x, layout)?))
    }

    /// The gradients of [`Self::train_synchronized`]. `dscale` and `dshift` are this rank's share.
    pub fn backward_synchronized<T: Element<Param = P>>(
        &self,
        group: &SyncGroup<impl Collective>,
        x: &[T],
        dy: &[T],
        trained: &Trained<T>,
    ) -> Result<Gradients<T>> {
        group.lend(|run| self.backward_by(run, trained.views(x, dy)?, trained))
    }
}
