//! libibverbs' declarations, and its ways of passing errors, lists and driver data.

use std::{ffi::c_int, io, mem::MaybeUninit, ptr, slice};

use super::{process::Process, refusal::Outcome};

/// Generated at build time.
#[allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    nonstandard_style,
    unsafe_op_in_unsafe_fn
)]
pub(crate) mod c {
    include!(env!("BINDINGS"));
}

/// A positive error number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

pub(crate) type Result<T = ()> = std::result::Result<T, Errno>;

impl Errno {
    pub(crate) const BUSY: Self = Self(c::EBUSY as c_int);
    pub(crate) const EMPTY: Self = Self(c::ENOENT as c_int);
    pub(crate) const FAULT: Self = Self(c::EFAULT as c_int);
    pub(crate) const INHERITED: Self = Self(c::EPERM as c_int);
    pub(crate) const INVALID: Self = Self(c::EINVAL as c_int);
    pub(crate) const IO: Self = Self(c::EIO as c_int);
    pub(crate) const NO_MEMORY: Self = Self(c::ENOMEM as c_int);
    pub(crate) const UNSUPPORTED: Self = Self(c::EOPNOTSUPP as c_int);

    pub(crate) fn last() -> Self {
        io::Error::last_os_error().raw_os_error().map_or(Self::IO, Self)
    }

    /// Stores the number in `errno`.
    pub(crate) fn set(self) {
        // SAFETY: The location is this thread's own, and always valid.
        unsafe { *c::__errno_location() = self.0 };
    }
}

/// Fails with `otherwise` unless `condition` holds.
#[inline]
pub(crate) fn require<E>(condition: bool, otherwise: E) -> std::result::Result<(), E> {
    if condition {
        Ok(())
    } else {
        Err(otherwise)
    }
}

/// The result of a verb that returns an error number.
#[inline]
pub(crate) fn status(outcome: Result) -> c_int {
    outcome.map_or_else(|errno| errno.0, |()| 0)
}

/// The result of a verb that returns an object, or null and sets `errno`.
pub(crate) fn pointer<T>(outcome: Result<*mut T>) -> *mut T {
    outcome.unwrap_or_else(|errno| {
        errno.set();
        ptr::null_mut()
    })
}

/// Calls an `ibv_cmd_*` function whose last four arguments are a command and a response, each with
/// its size, when the driver adds nothing to either. The buffers' types are the function's own.
macro_rules! plain_command {
    ($function:ident($($argument:expr),+)) => {{
        let mut command = Default::default();
        let mut response = Default::default();
        let command_size = size_of_val(&command);
        let response_size = size_of_val(&response);
        c::$function($($argument,)+ &mut command, command_size, &mut response, response_size)
    }};
}
pub(crate) use plain_command;

/// A list from C, which may be null if it is empty.
///
/// # Safety
///
/// Unless `length` is zero or `first` is null, they must describe memory that is valid for `'a`.
#[inline]
pub(crate) unsafe fn list<'a, T>(first: *const T, length: usize) -> &'a [T] {
    if length == 0 || first.is_null() {
        return &[];
    }
    // SAFETY: `first` is not null, so the caller promises `length` values there for `'a`.
    unsafe { slice::from_raw_parts(first, length) }
}

/// One of libibverbs' structures, followed by ours. A pointer to the first is one to the whole.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Extended<C, T> {
    pub(crate) core: C,
    pub(crate) data: T,
}

impl<C, T> Extended<C, T> {
    /// The pointer to give to an `ibv_cmd_*` function.
    pub(crate) fn raw(&mut self) -> *mut C {
        ptr::from_mut(self).cast()
    }

    /// # Safety
    ///
    /// `core` must begin an `Extended<C, T>` whose data nobody changes or drops during `'a`.
    #[inline]
    pub(crate) unsafe fn data<'a>(core: *mut C) -> &'a T {
        // SAFETY: The caller promises an `Extended` there, whose data stays as it is for `'a`. The
        // reference does not cover `core`, which C may change.
        unsafe { &(*core.cast::<Self>()).data }
    }
}

/// What [`Extended::create`] allocates. A pointer to the core is one to the whole.
#[repr(C)]
struct Created<C, T> {
    object: Extended<C, T>,
    creator: Process,
}

impl<C: Default, T> Extended<C, T> {
    /// A command, whose core libibverbs fills in.
    pub(crate) fn command(data: T) -> Self {
        Self { core: C::default(), data }
    }

    /// Allocates an object. `make` fills in its core, and may hand that address to the kernel.
    pub(crate) fn create(make: impl FnOnce(*mut C) -> Outcome<T>) -> Outcome<*mut C> {
        let object = Extended { core: C::default(), data: MaybeUninit::<T>::uninit() };
        let created = Box::into_raw(Box::new(Created { object, creator: Process::current()? }));
        match make(created.cast()) {
            Ok(data) => {
                // SAFETY: The object is live, and nothing reads its data before this returns.
                unsafe { (*created).object.data.write(data) };
                Ok(created.cast())
            }
            Err(refusal) => {
                // SAFETY: The pointer came from a box just now, and nobody has kept it.
                drop(unsafe { Box::from_raw(created) });
                Err(refusal)
            }
        }
    }

    /// The data of an object that this process has created, and not inherited through `fork`.
    ///
    /// # Safety
    ///
    /// `core` must come from [`Extended::create`], and must not be destroyed during `'a`.
    #[inline]
    pub(crate) unsafe fn own<'a>(core: *mut C) -> Result<&'a T> {
        // SAFETY: `create` allocated a `Created` there. `MaybeUninit<T>` has the layout of `T`.
        let creator = unsafe { (*core.cast::<Created<C, T>>()).creator };
        // SAFETY: `create` has initialized the data, and the caller keeps it from being dropped.
        require(creator.is_current(), Errno::INHERITED).map(|()| unsafe { Self::data(core) })
    }

    /// Frees an object, once `command` has destroyed the kernel's part of it.
    ///
    /// An inherited object is only forgotten. The parent still uses the kernel's part, and the
    /// child's copy may be locked or, after `ibv_fork_init`, have no rings mapped.
    ///
    /// # Safety
    ///
    /// `core` must come from [`Extended::create`]. On success it must not be used again.
    pub(crate) unsafe fn destroy(core: *mut C, command: impl FnOnce(&T) -> Outcome) -> Outcome {
        // SAFETY: `create` made `core`, and the borrow ends before the object is freed below.
        if let Ok(data) = unsafe { Self::own(core) } {
            command(data)?;
            // SAFETY: `create` made the pointer from such a box, and this is its last use.
            drop(unsafe { Box::from_raw(core.cast::<Created<C, T>>()) });
        }
        Ok(())
    }
}
