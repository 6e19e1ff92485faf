//! A training step whose results can be compared.

use batchnorm_core::{Activation, Backend, Element, Layout, Op, Plan, Saved, View, ViewMut};

/// The tensors of a forward and a backward call, with inputs that depend on the layout alone.
pub(crate) struct Step<T = f32> {
    pub(crate) layout: Layout,
    pub(crate) epsilon: f64,
    pub(crate) activation: Activation,
    pub(crate) saved: Saved,
    pub(crate) x: Vec<T>,
    pub(crate) dy: Vec<T>,
    pub(crate) y: Vec<T>,
    pub(crate) dx: Vec<T>,
}

impl<T: Element> Step<T> {
    pub(crate) fn new(layout: Layout) -> Self {
        // The variance is near the smallest epsilons, so that they make a difference.
        let values = |period| {
            (0..layout.span())
                .map(|i| T::from_f64((i * 7 % period) as f64 * 1e-4))
                .collect::<Vec<_>>()
        };
        let zeros = vec![T::default(); layout.span()];
        let (x, dy, y, dx) = (values(13), values(11), zeros.clone(), zeros);
        Self {
            layout,
            epsilon: 1e-7,
            activation: Activation::Relu,
            saved: Saved::new(),
            x,
            dy,
            y,
            dx,
        }
    }

    pub(crate) fn forward(&mut self) -> Op<'_> {
        let x = View::new(&self.x, &self.layout).unwrap();
        let op = Op::forward(x, ViewMut::new(&mut self.y, &self.layout).unwrap());
        op.epsilon(self.epsilon).activation(self.activation).save(&mut self.saved)
    }

    pub(crate) fn backward(&mut self) -> Op<'_> {
        let [x, dy, y] =
            [&self.x, &self.dy, &self.y].map(|it| View::new(it, &self.layout).unwrap());
        Op::backward(x, dy, &self.saved)
            .output(y)
            .dx(ViewMut::new(&mut self.dx, &self.layout).unwrap())
    }

    /// `y` and `dx` as they stand.
    pub(crate) fn outputs(&self) -> Vec<f64> {
        self.y.iter().chain(&self.dx).map(|value| value.to_f64()).collect()
    }

    /// Plans and runs both passes, and returns the outputs.
    pub(crate) fn train(mut self, backend: &dyn Backend) -> Vec<f64> {
        run(&plan(backend, &self.forward()), self.forward());
        run(&plan(backend, &self.backward()), self.backward());
        self.outputs()
    }
}

pub(crate) fn plan(backend: &dyn Backend, op: &Op) -> Plan {
    Plan::new(backend, &op.problem().unwrap()).unwrap()
}

pub(crate) fn run(plan: &Plan, op: Op) {
    plan.run(op, &mut vec![0u8; plan.scratch_bytes()]).unwrap();
}
