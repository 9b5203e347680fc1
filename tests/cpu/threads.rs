use moekit::Result;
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
