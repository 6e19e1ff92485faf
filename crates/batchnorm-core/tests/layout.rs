//! Layouts, the views over them, and their reduction to a geometry.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use batchnorm_core::{Arg, Error, Format, Geometry, Invalid, Layout, Op, Result, View, ViewMut};
use itertools::Itertools;
use rand::rngs::Xoshiro256PlusPlus as Rng;
use rand::{RngExt, SeedableRng};

fn indices(layout: &Layout) -> impl Iterator<Item = Vec<usize>> + use<> {
    layout.dims().iter().map(|&dim| 0..dim).multi_cartesian_product()
}

fn random_shape(rng: &mut Rng) -> (Vec<usize>, usize) {
    let rank = rng.random_range(2..=5);
    let mut dims: Vec<_> = (0..rank).map(|_| rng.random_range(1..=3)).collect();
    let channel_axis = rng.random_range(0..rank);
    dims[channel_axis] = [0, 1, 2, 3, 8, 19][rng.random_range(0..6)];
    (dims, channel_axis)
}

/// A named format, a slice of one, or any strides at all.
fn random_layout(rng: &mut Rng, dims: &[usize], channel_axis: usize) -> Layout {
    let formats = [Format::ChannelsFirst, Format::ChannelsLast, Format::Blocked(8)];
    let (format, axis) = (formats[rng.random_range(0..3)], rng.random_range(0..dims.len()));
    let layout = match rng.random_range(0..4) {
        0 => Layout::strided(
            dims,
            &dims.iter().map(|_| rng.random_range(0..40)).collect_vec(),
            channel_axis,
        ),
        1 if axis != channel_axis => {
            let mut larger = dims.to_vec();
            larger[axis] *= 2;
            let parent = Layout::dense(&larger, channel_axis, format).unwrap();
            parent.slice(axis, 0..larger[axis], 2).map(|(_, layout)| layout)
        }
        _ => Layout::dense(dims, channel_axis, format),
    };
    layout.unwrap()
}

#[test]
fn the_formats_place_elements_as_their_names_say() -> Result<()> {
    let dims = [2, 19, 3, 5];
    for (layout, offset, span, name) in [
        (Layout::channels_first(&dims)?, ((19 + 10) * 3 + 2) * 5 + 4, 570, "channels_first"),
        (Layout::channels_last(&dims)?, ((3 + 2) * 5 + 4) * 19 + 10, 570, "channels_last"),
        (Layout::blocked(&dims, 8)?, (((3 + 1) * 3 + 2) * 5 + 4) * 8 + 2, 720, "blocked8"),
        (Layout::blocked(&dims, 16)?, ((2 * 3 + 2) * 5 + 4) * 16 + 10, 960, "blocked16"),
        (Layout::strided(&dims, &[0, 1, 100, 20], 1)?, 290, 299, "strides(0,1,100,20)"),
    ] {
        assert_eq!(layout.offset(&[1, 10, 2, 4]), Some(offset), "{name}");
        assert_eq!((layout.span(), layout.to_string()), (span, name.into()));
        assert_eq!((layout.len(), layout.values_per_channel()), (570, 30));
        assert_eq!((layout.offset(&[1, 19, 0, 0]), layout.offset(&[0, 0, 0])), (None, None));
    }
    Ok(())
}

#[test]
fn a_view_stays_inside_its_buffer_and_an_output_never_overlaps() {
    let mut memory = vec![0f32; 10_000];
    for seed in 0..2000 {
        let mut rng = Rng::seed_from_u64(seed);
        let (dims, channel_axis) = random_shape(&mut rng);
        let layout = random_layout(&mut rng, &dims, channel_axis);
        let (span, case) = (layout.span(), format!("seed {seed}: {layout:?}"));
        let offsets: HashSet<_> = indices(&layout).map(|it| layout.offset(&it).unwrap()).collect();
        let padding = layout.channels().next_multiple_of(layout.block()) - layout.channels();
        assert_eq!(offsets.iter().max().map_or(0, |last| last + 1 + padding), span, "{case}");
        assert!(View::new(&memory[..span], &layout).is_ok(), "{case}");
        assert!(span == 0 || View::new(&memory[..span - 1], &layout).is_err(), "{case}");

        let writable = ViewMut::new(&mut memory, &layout).is_ok();
        assert!(!writable || offsets.len() == layout.len(), "{case}");
        let filled = offsets.len() + padding * layout.values_per_channel() == span;
        assert_eq!(layout.is_dense(), writable && filled, "{case}");
    }
}

#[test]
fn a_slice_names_the_elements_of_its_parent() {
    for seed in 0..2000 {
        let mut rng = Rng::seed_from_u64(seed);
        let (dims, channel_axis) = random_shape(&mut rng);
        let parent = random_layout(&mut rng, &dims, channel_axis);
        let (axis, step) = (rng.random_range(0..dims.len()), rng.random_range(1..=2));
        let start = rng.random_range(0..=dims[axis]);
        let end = rng.random_range(start..=dims[axis]);
        let Ok((first, slice)) = parent.slice(axis, start..end, step) else {
            assert!(parent.block() > 1 && axis == channel_axis, "seed {seed}");
            continue;
        };
        assert_eq!(slice.dims()[axis], (start..end).step_by(step).len(), "seed {seed}");
        assert!(first + slice.span() <= parent.span(), "seed {seed}");
        for mut index in indices(&slice) {
            let offset = first + slice.offset(&index).unwrap();
            index[axis] = start + index[axis] * step;
            assert_eq!(parent.offset(&index), Some(offset), "seed {seed}");
        }
    }
}

#[test]
fn a_geometry_visits_each_index_once_in_every_tensor() {
    let (memory, mut sums) = (vec![0f32; 10_000], vec![]);
    let tensors = [Arg::X, Arg::Dy, Arg::Y];
    for seed in 0..2000 {
        let mut rng = Rng::seed_from_u64(seed);
        let (dims, channel_axis) = random_shape(&mut rng);
        let x = random_layout(&mut rng, &dims, channel_axis);
        let [dy, y] = [(); 2]
            .map(|()| if rng.random() { x } else { random_layout(&mut rng, &dims, channel_axis) });
        let view = |layout| View::new(&memory, layout).unwrap();
        let given = &memory[..x.channels()];
        sums.resize(x.channels(), 0f32);
        let op = Op::frozen_backward(view(&x), view(&dy), given, given).dshift(&mut sums);
        let op = op.activation(batchnorm_core::Activation::Relu).output(view(&y));
        // One lead in four is a tensor that the problem lacks.
        let lead = [Arg::X, Arg::Dy, Arg::Y, Arg::Dx][rng.random_range(0..4)];
        let geometry = Geometry::new(&op.problem().unwrap(), lead);

        let places = itertools::iproduct!(
            0..geometry.channels(),
            0..geometry.rows(),
            0..geometry.inner().size
        );
        let visited = places.map(|(channel, row, inner)| {
            let within =
                |arg| geometry.row_offsets(row)[arg] + inner * geometry.inner().strides[arg];
            (channel, tensors.map(|arg| geometry.channel_axis(arg).offset(channel) + within(arg)))
        });
        let expected =
            indices(&x).map(|at| (at[channel_axis], [x, dy, y].map(|it| it.offset(&at).unwrap())));
        assert!(visited.sorted().eq(expected.sorted()), "seed {seed}: {geometry:?}");
        if x.format().is_some() && x.block() == 1 && [dy, y] == [x; 2] {
            assert_eq!(geometry.outer().len(), 1, "seed {seed}: {geometry:?}");
        }
    }
}

#[test]
fn a_stride_that_is_never_used_makes_no_difference() -> Result<()> {
    let hasher = RandomState::new();
    let (plain, blocked) = (Layout::channels_first(&[1, 8, 4])?, Layout::blocked(&[1, 8, 4], 8)?);
    for (layout, twin) in [
        (plain, Layout::strided(&[1, 8, 4], &[usize::MAX, 4, 1], 1)?),
        (blocked, Layout::blocked(&[1, 24, 4], 8)?.slice(1, 8..16, 1)?.1),
    ] {
        assert_eq!((layout, hasher.hash_one(layout)), (twin, hasher.hash_one(twin)));
    }
    assert_ne!(plain, Layout::contiguous(&[1, 8, 4], 2)?);
    assert_ne!(plain, Layout::channels_last(&[1, 8, 4])?);
    Ok(())
}

#[test]
fn bad_layouts_are_named() -> Result<()> {
    let blocked = Layout::blocked(&[2, 20], 8)?;
    let slice = |axis, range, step| blocked.slice(axis, range, step).map(|(_, layout)| layout);
    for (layout, message) in [
        (Layout::channels_first(&[4]), "needs 2 to 8 dimensions, got 1"),
        (Layout::channels_last(&[1; 9]), "needs 2 to 8 dimensions, got 9"),
        (Layout::contiguous(&[2, 3], 2), "axis 2 does not exist in a tensor of rank 2"),
        (Layout::strided(&[2, 3], &[1], 1), "expected 2 strides, one per dimension, got 1"),
        (Layout::blocked(&[2, 3], 0), "8 or 16 channels, got 0"),
        (Layout::blocked(&[2, 3], 264), "8 or 16 channels, got 264"),
        (slice(2, 0..1, 1), "axis 2 does not exist"),
        (slice(0, 0..3, 1), "within the axis"),
        (slice(0, 0..2, 0), "at least 1"),
        (slice(1, 4..16, 1), "whole blocks"),
        // The rest of this block holds other channels, which an output's padding would overwrite.
        (slice(1, 8..12, 1), "whole blocks"),
    ] {
        let error = layout.unwrap_err().to_string();
        assert!(error.contains(message), "`{error}` lacks `{message}`");
    }
    let (layout, broadcast) =
        (Layout::channels_first(&[2, 3])?, Layout::strided(&[2, 3], &[0, 1], 1)?);
    let invalid = |result: Result<ViewMut>| match result {
        Err(Error::Invalid(invalid)) => invalid,
        other => panic!("{other:?}"),
    };
    assert_eq!(
        invalid(ViewMut::new(&mut [0f32; 5], &layout)),
        Invalid::ShortBuffer { dims: vec![2, 3], expected: 6, actual: 5 }
    );
    assert!(matches!(invalid(ViewMut::new(&mut [0u8; 6], &layout)), Invalid::NotFloat { .. }));
    assert!(matches!(invalid(ViewMut::new(&mut [0f32; 6], &broadcast)), Invalid::Overlap { .. }));
    Ok(())
}

#[test]
fn sizes_near_the_end_of_the_address_space_never_wrap() {
    let sizes = [0, 1, 2, 1 << (usize::BITS / 2), usize::MAX >> 4, usize::MAX >> 1, usize::MAX];
    for numbers in itertools::repeat_n(sizes, 5).multi_cartesian_product() {
        let (dims, strides) = (&numbers[..3], [numbers[3], numbers[4], 1]);
        let dense =
            [Format::ChannelsLast, Format::Blocked(16)].map(|it| Layout::dense(dims, 1, it));
        for layout in dense.into_iter().chain([Layout::strided(dims, &strides, 1)]) {
            let Ok(layout) = layout else {
                assert!(matches!(layout, Err(Error::Invalid(Invalid::TooLarge { .. }))));
                continue;
            };
            // Overflow checks are on, so each of these fails if it wraps.
            let last = layout.offset(&dims.iter().map(|dim| dim.saturating_sub(1)).collect_vec());
            assert!(last.is_none_or(|last| last < layout.span()), "{layout:?}");
            assert!(layout.span().max(layout.len()) * size_of::<f64>() <= isize::MAX as usize);
            assert!(layout.is_dense() || layout.format().is_none(), "{layout:?}");
            let (first, slice) = layout.slice(0, dims[0] / 2..dims[0], usize::MAX).unwrap();
            assert!(first + slice.span() <= layout.span(), "{layout:?}");
        }
    }
}
