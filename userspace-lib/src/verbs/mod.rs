//! The functions that libibverbs calls. `post`, `builder`, `request` and `poll` are the data path.
//!
//! # Safety
//!
//! Every `extern "C"` function here is a verb, and its `SAFETY` comments build on these rules:
//!
//! - libibverbs finds a verb through the context of its first argument. So this provider made that
//!   object, and every other object that has the same context.
//! - The program passes pointers that are valid for the call, as the verb's manual page describes.
//! - The program uses no object after destroying it or closing its context, nor while it does so.

mod ah;
mod builder;
pub(crate) mod context;
mod cq;
mod device_memory;
mod domains;
mod events;
mod lax_post;
mod mappings;
mod mr;
mod poll;
mod post;
mod qp;
mod qp_init;
mod query;
mod request;
mod srq;
mod unsupported;
mod verb;
