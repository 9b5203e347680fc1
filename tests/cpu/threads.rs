use moekit::ops::{WriteSlice, WriteSliceArgs};
use moekit::{DType, Result};
use rayon::ThreadPoolBuilder;

use crate::layer::{FORMATS, Layer, stream};

#[test]
fn any_number_gives_the_same_bits() -> Result<()> {
    for format in FORMATS {
        let layer = Layer::new(format)?;
        let with = |threads| {
            let pool = ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| layer.run(&stream()?))
        };
        let alone = with(1)?;
        assert!(alone.iter().any(|&byte| byte != 0));
        for threads in [2, 3, 16] {
            assert!(with(threads)? == alone, "{format:?} changed with {threads} threads");
        }
    }
    Ok(())
}

/// Each row is more than one task copies, so tasks divide all three axes.
#[test]
fn a_large_slice_is_divided_on_every_axis() -> Result<()> {
    const WIDTH: usize = 300_000;
    let (stream, shape, window) = (stream()?, [3, 4, WIDTH], [1..3, 0..3, 5..WIDTH - 2]);
    let sizes = window.clone().map(|range| range.len());
    let values: Vec<i32> = (1..).take(sizes.iter().product()).collect();
    let (source, mut dest) = (stream.upload(&values, &sizes)?, stream.zeros(DType::I32, &shape)?);
    let plan = stream.device().plan(WriteSlice::new(DType::I32, &shape, &window))?;
    plan.run(&stream, WriteSliceArgs::new(dest.view_mut(), source.view()), None)?;

    let mut values = values.into_iter();
    for (at, got) in stream.download::<i32>(dest.view())?.into_iter().enumerate() {
        let index = [at / WIDTH / shape[1], at / WIDTH % shape[1], at % WIDTH];
        let inside = window.iter().zip(index).all(|(range, index)| range.contains(&index));
        assert_eq!(Some(got), if inside { values.next() } else { Some(0) }, "at {index:?}");
    }
    Ok(())
}
