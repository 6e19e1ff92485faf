//! The calls that the suite leaves out.

use batchnorm::DType;
use itertools::{Itertools, iproduct};

use super::row::{Epilogue, Order, Pair, Pass, Row, Scales, Variation};
use super::suite::CHAIN_GROUP;

/// One that streams through memory, and one that stays in cache.
const PLAIN: [([usize; 4], DType); 2] =
    [([32, 64, 56, 56], DType::F32), ([4, 256, 14, 14], DType::BF16)];

/// 16 KB and 21 MB in f32: one is all overhead, and the other all memory traffic.
const INTERFACE_SHAPES: [[usize; 4]; 2] = [[4, 40, 5, 5], [24, 96, 48, 48]];

fn vary(plain: &Row, variation: Variation) -> Pair {
    Pair::new(plain, variation, |row| row.variation = Some(variation))
}

/// Other types, layouts, activations, scales and ways to call, each beside a plain row.
pub(crate) fn variations() -> Vec<Pair> {
    use Variation::*;
    let mut pairs = Vec::new();
    for ((shape, dtype), &layout, pass) in iproduct!(PLAIN, Order::plain(4), Pass::USUAL) {
        let kind = (layout, dtype, pass);
        let plain = &Row { epilogue: Epilogue::Relu, ..Row::new("plain", &shape, kind) };
        let end = |plain, epilogue| Pair::new(plain, epilogue, |row| row.epilogue = epilogue);
        let silu = end(plain, Epilogue::Silu).varied;
        let unit = Pair::new(plain, "unit_scales", |row| row.scales = Some(Scales::Unit)).varied;
        pairs.extend([Epilogue::Silu, Epilogue::Hardswish].map(|it| end(plain, it)));
        pairs.extend([Epilogue::Gelu, Epilogue::GeluTanh, Epilogue::Mish].map(|it| end(&silu, it)));
        pairs.push(Pair::new(&unit, "large_scales", |row| row.scales = Some(Scales::Large)));
        pairs.push(Pair::new(plain, "double", |row| row.dtype = DType::F64));
        pairs.push(Pair::new(plain, "tenfold", |row| row.shape[0] *= 10));
        if pass == Pass::Backward {
            pairs.push(Pair::new(plain, "frozen", |row| row.pass = Pass::FrozenBackward));
        }
        if layout == Order::ChannelsLast {
            let blocked = |order| Pair::new(plain, order, |row| row.layout = order);
            pairs.extend([Order::Blocked8, Order::Blocked16].map(blocked));
        }
        // Backward needs the original x, so forward cannot run in place.
        let in_place = (pass != Pass::Forward).then_some(InPlace);
        let others = [MixedLayouts, ChannelSlice, Crop, VecAligned, Allocating, FirstCall];
        pairs.extend(in_place.into_iter().chain(others).map(|it| vary(plain, it)));
    }
    pairs
}

/// Synchronised, masked and recalibrating calls, on the suite's sequences and commonest layers.
pub(crate) fn statistics(suite: Vec<Row>) -> Vec<Pair> {
    use Variation::*;
    let pairs = |row: Row| {
        let ways: &[_] = match row.pass {
            Pass::Forward => &[Recalibrating],
            Pass::Backward => &[Synchronized, Lengths, Mask],
            _ => &[],
        };
        let plain = Row { with_forward: row.pass.is_backward(), ..row };
        ways.iter().map(move |&way| vary(&plain, way))
    };
    let is_kept = |row: &Row| row.group == "sequence" || row.group == CHAIN_GROUP && row.count >= 5;
    suite.into_iter().filter(is_kept).flat_map(pairs).collect()
}

/// The rows that a framework's layer can run: inference, and forward with backward.
pub(crate) fn whole_layers(rows: Vec<Row>) -> Vec<Row> {
    let rows = rows.into_iter().filter(|row| row.pass != Pass::Forward);
    rows.map(|row| Row { with_forward: row.pass.is_backward(), ..row }).collect()
}

/// What candle's own layer can run of ResNet-50's shapes.
pub(crate) fn for_candle(suite: Vec<Row>) -> Vec<Row> {
    let rows = whole_layers(suite).into_iter().filter(|row| {
        (&row.group[..], row.layout, row.dtype) == (CHAIN_GROUP, Order::ChannelsFirst, DType::F32)
    });
    rows.map(|row| Row { epilogue: Epilogue::None, ..row }).unique_by(Row::to_string).collect()
}

/// One feature at a time, to be timed through each interface.
pub(crate) fn features() -> Vec<Row> {
    let mut rows = Vec::new();
    for (shape, pass) in iproduct!(INTERFACE_SHAPES, [Pass::Inference, Pass::Backward]) {
        let plain = Row::new("plain", &shape, (Order::ChannelsFirst, DType::F32, pass));
        rows.push(plain.clone());
        rows.push(Row { epilogue: Epilogue::AddRelu, ..plain.clone() });
        rows.push(Row { dtype: DType::BF16, ..plain.clone() });
        rows.push(Row { layout: Order::ChannelsLast, ..plain.clone() });
        if pass.is_backward() {
            rows.extend(
                [Variation::Mask, Variation::Synchronized].map(|it| vary(&plain, it).varied),
            );
            rows.push(Row { epilogue: Epilogue::Silu, ..plain.clone() });
            rows.push(Row { pass: Pass::FrozenBackward, ..plain });
        }
    }
    whole_layers(rows)
}

/// Calls so small that what surrounds the kernel shows.
pub(crate) fn tiny() -> Vec<Row> {
    let row = |pass| Row::new("latency", &[16, 64], (Order::ChannelsLast, DType::F32, pass));
    Pass::USUAL.map(|pass| Row { epilogue: Epilogue::Relu, ..row(pass) }).into()
}
