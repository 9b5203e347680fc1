//! Finding and launching embedded kernels, for any vendor.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError};

use crate::backend::{Backend, Raw, RawStream};
use crate::{Error, Result, Stream};

/// What a GPU backend adds to [`Backend`].
pub(crate) trait GpuDriver: Backend {
    fn modules(&self) -> &Modules;

    fn load_module(&self, image: &'static [u8]) -> Result<Raw>;

    /// Loads a kernel completely, and allows it `shared_bytes` of dynamic shared memory.
    fn load_function(&self, module: Raw, symbol: &CStr, shared_bytes: u32) -> Result<Raw>;

    /// # Safety
    /// `params` points to the `size` bytes of the kernel's one argument, and with them and this
    /// geometry the kernel stays within memory that it may use on this stream.
    unsafe fn launch(
        &self,
        on: RawStream,
        function: Raw,
        launch: &Launch,
        params: *const c_void,
        size: usize,
    ) -> Result<()>;
}

/// The geometry of one launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch {
    pub grid: [u32; 3],
    pub threads: u32,
    pub cluster: [u32; 3],
    pub shared_bytes: u32,
    /// Whether it may start while the kernel before it still runs, where the hardware has PDL. So
    /// every kernel waits for its grid dependency before it touches global memory.
    pub pdl: bool,
}

impl Launch {
    pub fn new(blocks: u32, threads: u32) -> Self {
        Self { grid: [blocks, 1, 1], threads, cluster: [1; 3], shared_bytes: 0, pdl: true }
    }
}

/// Aligns an embedded ELF image for the driver's parser.
#[repr(C, align(64))]
pub(crate) struct CodeObject<Bytes: ?Sized = [u8]>(pub Bytes);

/// A backend's code objects, each loaded when a plan first needs it.
pub(crate) struct Modules {
    embedded: &'static [(&'static str, &'static CodeObject)],
    loaded: Mutex<Loaded>,
}

#[derive(Default)]
struct Loaded {
    modules: HashMap<&'static str, Raw>,
    functions: HashMap<String, Raw>,
}

impl Modules {
    pub fn new(embedded: &'static [(&'static str, &'static CodeObject)]) -> Self {
        Self { embedded, loaded: Mutex::default() }
    }
}

/// A loaded kernel whose one argument is a `P`.
pub(crate) struct Entry<P> {
    driver: Arc<dyn GpuDriver>,
    function: Raw,
    params: PhantomData<fn(P)>,
}

impl<P> Entry<P> {
    /// `module` is the stem of the source file; symbols are unique across all of them.
    pub fn load(driver: &Arc<dyn GpuDriver>, module: &str, symbol: &str) -> Result<Self> {
        Self::load_with_shared(driver, module, symbol, 0)
    }

    /// `shared_bytes` is the most dynamic shared memory that any launch of the kernel uses.
    pub fn load_with_shared(
        driver: &Arc<dyn GpuDriver>,
        module: &str,
        symbol: &str,
        shared_bytes: u32,
    ) -> Result<Self> {
        let entry = |function| Self { driver: Arc::clone(driver), function, params: PhantomData };
        let Modules { embedded, loaded } = driver.modules();
        let mut loaded = loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&function) = loaded.functions.get(symbol) {
            return Ok(entry(function));
        }
        let missing = || Error::invalid("plan", "kernel", "be embedded", (module, symbol));
        let (name, image) =
            embedded.iter().find(|(name, _)| *name == module).ok_or_else(missing)?;
        let handle = match loaded.modules.get(name) {
            Some(&handle) => handle,
            None => driver.load_module(&image.0)?,
        };
        loaded.modules.insert(name, handle);
        let c_symbol = CString::new(symbol).map_err(|_| missing())?;
        let function = driver.load_function(handle, &c_symbol, shared_bytes)?;
        loaded.functions.insert(symbol.to_owned(), function);
        Ok(entry(function))
    }

    #[cfg(feature = "cuda")]
    pub fn function(&self) -> Raw {
        self.function
    }

    /// An empty grid launches nothing.
    ///
    /// # Safety
    /// The kernel takes a `P`, and with these parameters and this geometry it stays within memory
    /// that it may use on `stream`.
    pub unsafe fn launch(&self, stream: &Stream, launch: &Launch, params: &P) -> Result<()> {
        if launch.grid.contains(&0) {
            return Ok(());
        }
        let launch = &Launch { pdl: launch.pdl && stream.pdl.get(), ..*launch };
        let params = std::ptr::from_ref(params).cast();
        // SAFETY: the caller's promise.
        unsafe { self.driver.launch(stream.raw(), self.function, launch, params, size_of::<P>()) }
    }
}
