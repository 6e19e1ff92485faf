//! A tensor of more than 2³¹ elements. Its first half repeats one sample and its second half another,
//! so each sample's results are those of a batch of just the two, which the reference can afford.

use batchnorm_core::{Arg, Buffer, BufferMut, DType, Dy, Error, Layout, Op, Plan, Result};
use batchnorm_core::{ForwardRecord, SavedArray, SavedMut, SavedRef, Scalar, View, ViewMut, f16};

use super::{Report, Subject};
use crate::cases::ordinary;
use crate::memory::Allocation;
use crate::reference::Audit;

const DIMS: [usize; 5] = [70, 32, 100, 100, 100];
const CHECKED_CHANNELS: [usize; 2] = [0, DIMS[1] - 1];

/// Runs forward, and backward with `dx` over `dy`, in 9 GB of the subject's memory.
pub(crate) fn run(subject: &Subject, report: &mut Report) -> Result<()> {
    let (layout, device) = (Layout::channels_first(&DIMS)?, subject.memory.device());
    if layout.len() > subject.max_elements {
        report.skipped += 1;
        return Ok(());
    }
    let pair = Layout::channels_first(&[&[2], &DIMS[1..]].concat())?;
    let saved_len = SavedArray::COUNT * layout.channels();
    let saved = subject.memory.allocate(saved_len * size_of::<f32>());
    let [mut input, mut output] =
        [(); 2].map(|()| subject.memory.allocate(layout.len() * size_of::<f16>()));
    let (x, dy) = (ordinary::<f16>(Arg::X, &pair, 0), ordinary::<f16>(Arg::Dy, &pair, 0));
    spread(&mut *input, &x);

    let mut records = [ForwardRecord::default(); 2];
    for result in [Arg::Y, Arg::Dx] {
        let [whole, two] = records;
        spread(&mut *output, &dy);
        let op = |layout, record| -> Result<Op> {
            let len = Layout::len(layout);
            // SAFETY: the allocations are this large and apart, forward fills the saved statistics
            // before backward reads them, and only one op at a time is run.
            let (x, output, saved) = unsafe {
                (
                    Buffer::from_raw_parts(input.address(), len, DType::F16, device),
                    BufferMut::from_raw_parts(output.address(), len, DType::F16, device),
                    saved.address(),
                )
            };
            let (x, output) = (View::new(x, layout)?, ViewMut::new(output, layout)?);
            // SAFETY: as above.
            Ok(unsafe {
                match result {
                    Arg::Y => {
                        let saved = BufferMut::from_raw_parts(saved, saved_len, DType::F32, device);
                        Op::forward(x, output).save(SavedMut::lent(saved))
                    }
                    _ => {
                        let saved = Buffer::from_raw_parts(saved, saved_len, DType::F32, device);
                        Op::backward(x, Dy::ReplaceWithDx(output), SavedRef::new(saved, record))
                    }
                }
            })
        };
        let (problem, small) = (op(&layout, &whole)?.problem()?, op(&pair, &two)?.problem()?);
        if result == Arg::Y {
            records = [op(&layout, &whole)?.planned_record()?, op(&pair, &two)?.planned_record()?];
        }
        let plan = match (Plan::new(subject.backend, &problem), subject.refusal(&problem)) {
            (Err(Error::Unsupported(_)), Some(why)) => {
                *report.refusals.entry(why).or_default() += 1;
                return Ok(());
            }
            (Ok(_), Some(why)) => {
                report.failures.push(format!("{problem}: it was planned, in spite of: {why}"));
                return Ok(());
            }
            (plan, _) => plan?,
        };
        let scratch = subject.memory.allocate(plan.scratch_bytes().max(1));
        // SAFETY: the allocation is this large, and nothing else uses it.
        let lent = unsafe {
            BufferMut::from_raw_parts(scratch.address(), plan.scratch_bytes(), Scalar::U8, device)
        };
        plan.run(op(&layout, &whole)?.stream(subject.memory.stream()), lent)?;
        report.calls += 1;

        let mut values = vec![f16::ZERO; pair.len()];
        for first in 0..DIMS[0] / 2 {
            let samples = bytemuck::cast_slice_mut::<_, u8>(&mut values).chunks_mut(SAMPLE_BYTES);
            for (index, sample) in [first, first + DIMS[0] / 2].into_iter().zip(samples) {
                output.download(index * SAMPLE_BYTES, sample);
            }
            let audit = Audit::new(&small).input(Arg::X, &x).input(Arg::Dy, &dy);
            if let Err(miss) =
                audit.output(result, &values).check(CHECKED_CHANNELS, subject.tolerance)
            {
                report.failures.push(format!("{problem} [samples from {first}]: {miss}"));
            }
        }
    }
    Ok(())
}

const SAMPLE_BYTES: usize = DIMS[1] * DIMS[2] * DIMS[3] * DIMS[4] * size_of::<f16>();

/// Fills each half of the tensor with one sample of `pair`.
fn spread(tensor: &mut dyn Allocation, pair: &[f16]) {
    for index in 0..DIMS[0] {
        let sample = &bytemuck::cast_slice(pair)[index / (DIMS[0] / 2) * SAMPLE_BYTES..];
        tensor.upload(index * SAMPLE_BYTES, &sample[..SAMPLE_BYTES]);
    }
}
