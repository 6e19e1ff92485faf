//! The calls that the suite leaves out, each beside the plain row that it varies.

use batchnorm::DType;
use itertools::iproduct;

use crate::row::{Epilogue, Order, Pair, Pass, Row, Variation};

/// The plain rows: one that streams through memory, and one that stays in cache.
const BASES: [([usize; 4], DType); 2] =
    [([32, 64, 56, 56], DType::F32), ([4, 256, 14, 14], DType::BF16)];

/// Every variation of every plain row.
pub fn pairs() -> Vec<Pair> {
    let plain = |((shape, dtype), &layout, pass): (([usize; 4], DType), _, _)| Row {
        group: "plain".into(),
        shape: shape.into(),
        epilogue: Epilogue::Relu,
        count: 1,
        layout,
        dtype,
        pass,
        variation: None,
    };
    let pairs = |plain: Row| {
        variations(&plain).into_iter().map(move |varied| Pair { plain: plain.clone(), varied })
    };
    iproduct!(BASES, Order::plain(4), Pass::USUAL).map(plain).flat_map(pairs).collect()
}

fn variations(plain: &Row) -> Vec<Row> {
    use Variation::*;
    let named = |group: &str| Row { group: group.into(), ..plain.clone() };
    let tenfold = [&[plain.shape[0] * 10], &plain.shape[1..]].concat();
    let mut rows = vec![
        Row { dtype: DType::F64, ..named("double") },
        Row { epilogue: Epilogue::Silu, ..named("smooth") },
        Row { shape: tenfold, ..named("tenfold") },
    ];
    if plain.pass == Pass::Backward {
        rows.push(Row { pass: Pass::FrozenBackward, ..named("frozen") });
    }
    if plain.layout == Order::ChannelsLast {
        let blocked = |layout| Row { layout, ..named("blocked") };
        rows.extend([Order::Blocked8, Order::Blocked16].map(blocked));
    }
    // Backward needs the original x, so forward cannot run in place.
    let in_place = (plain.pass != Pass::Forward).then_some(InPlace);
    let others = [MixedLayouts, ChannelSlice, Crop, VecAligned, Allocating, FirstCall];
    let varied = |variation| Row { variation: Some(variation), ..named("varied") };
    rows.extend(in_place.into_iter().chain(others).map(varied));
    rows
}
