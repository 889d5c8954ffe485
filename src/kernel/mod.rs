//! System calls and the kernel's byte formats. The only place for `unsafe`.
#![allow(unsafe_code)]

mod family;
pub mod memory;
pub mod net;
pub mod netfilter;
pub mod process;
pub mod syns;

pub use family::Family;
