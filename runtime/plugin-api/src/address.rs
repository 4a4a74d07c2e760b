//! Host and device addresses, as types that cannot be mixed up.

use std::fmt;
use std::ops::{Add, Sub};

macro_rules! address_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// Arithmetic wraps: the base of an array section may lie outside any object.
        #[repr(transparent)]
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        pub struct $name(pub usize);

        impl $name {
            /// The null pointer.
            pub const NULL: Self = Self(0);

            /// Whether this is the null pointer.
            pub const fn is_null(self) -> bool {
                self.0 == 0
            }

            /// The address that a C pointer holds.
            pub fn from_ptr<T>(pointer: *const T) -> Self {
                Self(pointer.expose_provenance())
            }

            /// This address as a C pointer.
            pub fn as_ptr<T>(self) -> *mut T {
                std::ptr::with_exposed_provenance_mut(self.0)
            }
        }

        impl Add<usize> for $name {
            type Output = Self;

            fn add(self, bytes: usize) -> Self {
                Self(self.0.wrapping_add(bytes))
            }
        }

        impl Sub for $name {
            type Output = usize;

            fn sub(self, origin: Self) -> usize {
                self.0.wrapping_sub(origin.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }
    };
}

address_type! {
    /// An address in the program's own memory.
    HostAddr
}

address_type! {
    /// An address as a kernel sees it.
    DeviceAddr
}
