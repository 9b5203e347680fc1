//! The backward passes of the layer and of the router.

pub(crate) mod layer;
pub(crate) mod router;
pub(crate) mod steps;
