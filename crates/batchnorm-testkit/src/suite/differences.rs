//! Backward against finite differences of the subject's own forward pass, which rests on no formula
//! for the gradients.

use batchnorm_core::{Activation, Arg, DType, Derivative};

use super::inputs::Shard;
use super::launch::Arguments;
use super::trial::Trial;

impl Trial<'_> {
    /// Nudges each input value both ways, and compares the change in `Σ dy × y` with its gradient.
    pub(crate) fn compare_differences(&mut self) {
        // A longer step has less noise from rounding, and more error from curvature.
        let (step, tolerance) =
            if self.case.dtype == DType::F64 { (1e-6, 1e-7) } else { (4e-3, 1e-2) };
        let (shard, pass) = (Shard::whole(self.case), self.passes()[0]);
        let known = self.forward();
        let gradients = self.backward(&known);
        let dy = gradients.images[&Arg::Dy].values();
        let pairs = [
            (Arg::X, Arg::Dx),
            (Arg::Residual, Arg::DResidual),
            (Arg::Scale, Arg::DScale),
            (Arg::Shift, Arg::DShift),
        ];
        for (input, gradient) in pairs.into_iter().filter(|pair| self.case.has(pair.1)) {
            for channel in 0..self.case.channels() {
                for (index, actual) in
                    gradients.output(gradient).read(channel).into_iter().enumerate()
                {
                    let [below, above] = [-step, step].map(|step| {
                        let mut image = known.images[&input].clone();
                        let mut values = image.read(channel);
                        values[index] += step;
                        image.write(channel, &values);
                        let nudged =
                            Arguments { images: [(input, image)].into(), ..Arguments::default() };
                        self.call(pass, &shard, &nudged).output(Arg::Y).values()
                    });
                    if crosses_kink(self.case.activation, &below, &above) {
                        continue;
                    }
                    let changes = above.iter().zip(&below).map(|(above, below)| above - below);
                    let slope = changes.zip(&dy).map(|(y, dy)| y * dy).sum::<f64>() / (2.0 * step);
                    if actual.is_nan() || (actual - slope).abs() > tolerance * (1.0 + slope.abs()) {
                        let call = format!(
                            "{} {} {}",
                            self.passes()[1],
                            self.case.dtype,
                            self.case.activation
                        );
                        let place = format!("{gradient} of channel {channel} at {index}");
                        self.fail(&call, format!("{place} is {actual}, but y's slope is {slope}"));
                    }
                }
            }
        }
    }
}

fn crosses_kink(activation: Activation, below: &[f64], above: &[f64]) -> bool {
    let side = |y: &f64| (*y > 0.0, *y < 6.0);
    activation.derivative() == Derivative::FromOutput
        && !below.iter().map(side).eq(above.iter().map(side))
}
