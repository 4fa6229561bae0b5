// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Macros that declare layouts. Each also lists what it declared, for the hardware manual.

/// Derives what lets a type be read from, and written to, shared memory.
macro_rules! plain {
    ($item:item) => {
        #[derive(
            Clone,
            Copy,
            Debug,
            Default,
            PartialEq,
            Eq,
            zerocopy_derive::FromBytes,
            zerocopy_derive::IntoBytes,
            zerocopy_derive::Immutable,
            zerocopy_derive::KnownLayout,
        )]
        $item
    };
}

/// Declares structures without padding, each with its size in bytes.
macro_rules! layout {
    ($(
        $(#[doc = $doc:literal])+
        struct $name:ident[$size:literal] {
            $($(#[doc = $field_doc:literal])+ $field:ident: $type:ty,)*
        }
    )+) => {$(
        plain! {
            $(#[doc = $doc])+
            #[repr(C)]
            pub struct $name {
                $($(#[doc = $field_doc])+ pub $field: $type,)*
            }
        }

        const _: () = assert!(core::mem::size_of::<$name>() == $size);

        impl $name {
            /// The name, offset, size and meaning of each field.
            pub const FIELDS: &'static [(&'static str, usize, usize, &'static str)] = &[$((
                stringify!($field),
                core::mem::offset_of!($name, $field),
                core::mem::size_of::<$type>(),
                concat!($($field_doc),+),
            ),)*];
        }
    )+};
}

/// Declares enumerations that can hold values which they do not name.
macro_rules! codes {
    ($(
        $(#[doc = $doc:literal])+
        enum $name:ident: $type:ty {
            $($(#[doc = $code_doc:literal])+ $code:ident = $value:expr,)+
        }
    )+) => {$(
        plain! {
            $(#[doc = $doc])+
            #[derive(Hash)]
            #[repr(transparent)]
            pub struct $name(pub $type);
        }

        impl $name {
            $($(#[doc = $code_doc])+ pub const $code: Self = Self($value);)+

            /// The name, value and meaning of each code.
            pub const CODES: &'static [(&'static str, $type, &'static str)] =
                &[$((stringify!($code), $value, concat!($($code_doc),+)),)+];

            /// The name of this code, if it has one.
            pub fn name(self) -> Option<&'static str> {
                Self::CODES.iter().find(|code| code.1 == self.0).map(|code| code.0)
            }
        }
    )+};
}

/// Declares a set of bits.
macro_rules! flags {
    (
        $(#[doc = $doc:literal])+
        enum $name:ident: $type:ty {
            $($(#[doc = $flag_doc:literal])+ $flag:ident = $value:expr,)+
        }
    ) => {
        codes! {
            $(#[doc = $doc])+
            enum $name: $type { $($(#[doc = $flag_doc])+ $flag = $value,)+ }
        }

        impl $name {
            /// No bit.
            pub const NONE: Self = Self(0);
            /// Every bit that has a meaning.
            pub const ALL: Self = Self(0 $(| $value)+);

            /// Whether every bit of `other` is set here.
            #[inline]
            pub const fn contains(self, other: Self) -> bool {
                self.0 & other.0 == other.0
            }

            /// These bits if `condition` holds, and otherwise none.
            #[inline]
            pub const fn when(self, condition: bool) -> Self {
                if condition { self } else { Self::NONE }
            }
        }

        impl core::ops::BitAnd for $name {
            type Output = Self;

            #[inline]
            fn bitand(self, other: Self) -> Self {
                Self(self.0 & other.0)
            }
        }

        impl core::ops::BitOr for $name {
            type Output = Self;

            #[inline]
            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }
    };
}
