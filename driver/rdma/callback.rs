// SPDX-License-Identifier: GPL-2.0

//! Making C callbacks of safe functions.
//!
//! `ib_core` passes the same few kinds of pointer to all of its operations. Each kind has a type
//! here or in [`object`](crate::object), whose [`Arg`] implementation says what the pointer must be
//! and converts it. An operation is then a safe function, whose signature is its contract with C.

use core::{mem::MaybeUninit, ops::Deref};

use kernel::prelude::*;

/// The type of a parameter of a callback.
pub(crate) trait Arg {
    /// What C passes.
    type Raw;

    /// # Safety
    ///
    /// `raw` must be what the implementation's documentation says, while the result exists.
    unsafe fn from_raw(raw: Self::Raw) -> Self;
}

/// The type of the result of a callback.
pub(crate) trait Return {
    /// What C gets.
    type Raw;

    fn into_raw(self) -> Self::Raw;
}

/// Numbers and raw pointers may have any value, and pass unchanged.
macro_rules! unchanged {
    ($($type:ty $(where $target:ident)?),+) => {$(
        impl$(<$target>)? Arg for $type {
            type Raw = Self;

            unsafe fn from_raw(raw: Self) -> Self {
                raw
            }
        }

        impl$(<$target>)? Return for $type {
            type Raw = Self;

            fn into_raw(self) -> Self {
                self
            }
        }
    )+};
}
unchanged!((), u8, u16, u32, u64, i32, *const T where T, *mut T where T);

/// The pointer must be to a valid value, which nothing writes.
impl<T> Arg for &T {
    type Raw = *const T;

    unsafe fn from_raw(raw: *const T) -> Self {
        // SAFETY: The value is valid, and is not written while the reference exists.
        unsafe { &*raw }
    }
}

/// The pointer must be to a valid value, which nothing else uses.
impl<T> Arg for &mut T {
    type Raw = *mut T;

    unsafe fn from_raw(raw: *mut T) -> Self {
        // SAFETY: The value is valid, and is not otherwise used while the reference exists.
        unsafe { &mut *raw }
    }
}

/// An input that C passes without `const`.
pub(crate) struct In<'a, T>(&'a T);

/// The pointer must be to a valid value, which nothing writes.
impl<T> Arg for In<'_, T> {
    type Raw = *mut T;

    unsafe fn from_raw(raw: *mut T) -> Self {
        // SAFETY: The value is valid, and is not written while the reference exists.
        Self(unsafe { &*raw })
    }
}

impl<T> Deref for In<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
    }
}

/// An output, which may be uninitialized.
pub(crate) struct Out<'a, T>(pub(crate) &'a mut MaybeUninit<T>);

/// The pointer must be writable, and nothing else may use what it points to.
impl<T> Arg for Out<'_, T> {
    type Raw = *mut T;

    unsafe fn from_raw(raw: *mut T) -> Self {
        // SAFETY: The place is writable and not otherwise used, and `MaybeUninit` needs no value.
        Self(unsafe { &mut *raw.cast() })
    }
}

impl<T> Out<'_, T> {
    pub(crate) fn write(self, value: T) {
        self.0.write(value);
    }
}

/// A failure becomes a negative error number, or an error pointer.
macro_rules! result {
    ($($type:ty $(where $target:ident)? => $raw:ty: $failure:ident, $success:expr;)+) => {$(
        impl$(<$target>)? Return for Result<$type> {
            type Raw = $raw;

            fn into_raw(self) -> $raw {
                self.map_or_else(Error::$failure, $success)
            }
        }
    )+};
}
result! {
    () => c_int: to_errno, |()| 0;
    c_int => c_int: to_errno, |count| count;
    *mut T where T => *mut T: to_ptr, |object| object;
}

/// A function whose parameters, which `Args` lists, and whose result can be converted.
pub(crate) trait Callback<Args>: Copy {
    /// The type of the C function pointer.
    type Raw;

    /// Returns a C function that converts its arguments and calls the function item `self`.
    ///
    /// # Safety
    ///
    /// The function must be generic over its parameters' lifetimes, so that it keeps none. Each
    /// call of the result must pass what each parameter's [`Arg`] needs, until it returns.
    unsafe fn to_c(self) -> Option<Self::Raw>;

    /// Returns the C function only if the driver implements the operation.
    ///
    /// # Safety
    ///
    /// The requirements are those of [`Callback::to_c`].
    unsafe fn to_c_if(self, is_implemented: bool) -> Option<Self::Raw> {
        // SAFETY: The caller meets the requirements of `to_c`.
        unsafe { self.to_c() }.filter(|_| is_implemented)
    }
}

/// Implements [`Callback`] for functions with these parameters, and with each shorter list.
macro_rules! callbacks {
    () => {};
    ($first:ident $($rest:ident)*) => {
        callbacks!(@ $first $($rest)*);
        callbacks!($($rest)*);
    };
    (@ $($arg:ident)+) => {
        #[allow(non_snake_case)]
        impl<V: Fn($($arg),+) -> R + Copy, $($arg: Arg,)+ R: Return> Callback<($($arg,)+)> for V {
            type Raw = unsafe extern "C" fn($($arg::Raw),+) -> R::Raw;

            unsafe fn to_c(self) -> Option<Self::Raw> {
                /// # Safety
                ///
                /// Each argument must be what its [`Arg`] needs, until the call returns.
                unsafe extern "C" fn call<V: Fn($($arg),+) -> R, $($arg: Arg,)+ R: Return>(
                    $($arg: $arg::Raw),+
                ) -> R::Raw {
                    const { assert!(size_of::<V>() == 0) };
                    // SAFETY: `V` has no bytes, so this is a copy of the `self` of `to_c`.
                    let function: V = unsafe { core::mem::zeroed() };
                    // SAFETY: Each argument is what its type needs, and `function` keeps none.
                    unsafe { function($($arg::from_raw($arg)),+) }.into_raw()
                }
                Some(call::<V, $($arg,)+ R>)
            }
        }
    };
}
callbacks!(A B C D E F G H I);
