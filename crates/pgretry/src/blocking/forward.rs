//! Setters that a blocking type passes to the async one inside it.

macro_rules! forward {
    ($to:literal: $($name:ident($($argument:ident: $type:ty),*);)+) => {$(
        #[doc = concat!(
            "See [`pgretry::", $to, "::", stringify!($name), "`](crate::", $to, "::", stringify!($name), ")."
        )]
        pub fn $name(self, $($argument: $type),*) -> Self {
            Self(self.0.$name($($argument),*))
        }
    )+};
}

pub(super) use forward;
