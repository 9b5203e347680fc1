//! Writes the C++ twin of each kernel parameter struct, with assertions on Rust's size and offsets.

/// A Rust type that may appear in a parameter struct.
pub trait CType {
    fn c_name() -> String;

    fn declare(field: &str) -> String {
        format!("{} {field}", Self::c_name())
    }
}

macro_rules! scalars {
    ($($rust:ty => $c:literal),*) => {$(
        impl CType for $rust {
            fn c_name() -> String {
                $c.to_owned()
            }
        }
    )*};
}
scalars!(u8 => "u8", u16 => "u16", u32 => "u32", u64 => "u64", i32 => "i32", i64 => "i64");
scalars!(f32 => "float", std::ffi::c_void => "void");

impl<T: CType> CType for *const T {
    fn c_name() -> String {
        format!("const {}*", T::c_name())
    }
}

impl<T: CType> CType for *mut T {
    fn c_name() -> String {
        format!("{}*", T::c_name())
    }
}

impl<T: CType, const N: usize> CType for [T; N] {
    fn c_name() -> String {
        T::c_name()
    }

    fn declare(field: &str) -> String {
        T::declare(&format!("{field}[{N}]"))
    }
}

pub struct Field {
    pub name: &'static str,
    pub declaration: String,
    pub offset: usize,
}

pub fn c_struct<T: CType>(fields: &[Field]) -> String {
    let name = T::c_name();
    let mut text = format!("struct alignas({}) {name} {{\n", align_of::<T>());
    text.extend(fields.iter().map(|field| format!("  {};\n", field.declaration)));
    text += &format!("}};\nstatic_assert(sizeof({name}) == {});\n", size_of::<T>());
    text.extend(fields.iter().map(|Field { name: field, offset, .. }| {
        format!("static_assert(__builtin_offsetof({name}, {field}) == {offset});\n")
    }));
    // For a kernel that takes the fields as separate arguments.
    let list = |part: fn(&Field) -> &str| fields.iter().map(part).collect::<Vec<_>>().join(", ");
    text += &format!("#define {name}_DECLARATIONS {}\n", list(|field| &field.declaration));
    text + &format!("#define {name}_NAMES {}\n", list(|field| field.name))
}

/// Declares the items as the library's macro does, and `header()`, which returns their C++. A file
/// that uses another's structs needs that header included first.
macro_rules! kernel_params {
    (@items [$($c:expr,)*]) => {
        pub fn header() -> String {
            ["#pragma once\n#include \"vendor.cuh\"\n".to_owned(), $($c,)*].concat()
        }
    };
    (@items [$($c:expr,)*] $(#[$meta:meta])* const $name:ident: $ty:ty = $value:expr; $($rest:tt)*) => {
        pub const $name: $ty = $value;
        kernel_params!(@items [$($c,)* {
            let declaration = <$ty as $crate::kernels::params::CType>::declare(stringify!($name));
            let value = format!("{:?}", $name).replace('[', "{").replace(']', "}");
            format!("constexpr {declaration} = {value};\n")
        },] $($rest)*);
    };
    (
        @items [$($c:expr,)*]
        $(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $ty:ty,)* }
        $($rest:tt)*
    ) => {
        #[repr(C)]
        $(#[$meta])* pub struct $name { $($field: $ty,)* }
        impl $crate::kernels::params::CType for $name {
            fn c_name() -> String {
                stringify!($name).to_owned()
            }
        }
        kernel_params!(@items [$($c,)* $crate::kernels::params::c_struct::<$name>(&[$(
            $crate::kernels::params::Field {
                name: stringify!($field),
                declaration: <$ty as $crate::kernels::params::CType>::declare(stringify!($field)),
                offset: std::mem::offset_of!($name, $field),
            },
        )*]),] $($rest)*);
    };
    (@items $($malformed:tt)*) => {
        compile_error!("expected `const` and `struct` items, with a comma after every field");
    };
    ($($items:tt)*) => {
        kernel_params!(@items [] $($items)*);
    };
}

/// Declares one module for each file of parameters, and lists their headers.
macro_rules! param_files {
    ($($name:ident),* $(,)?) => {
        $(pub mod $name;)*
        pub const HEADERS: &[(&str, fn() -> String)] = &[$((stringify!($name), $name::header)),*];
    };
}
