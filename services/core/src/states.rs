//! The enums that the database and the public API share, each defined once for both.

use leasehold_proto::v1;

macro_rules! enums {
    ($($name:ident as $sql:literal { $($variant:ident),* })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, sqlx::Type)]
        #[sqlx(type_name = $sql, rename_all = "snake_case")]
        pub(crate) enum $name { $($variant),* }

        impl From<$name> for v1::$name {
            fn from(value: $name) -> Self {
                match value { $($name::$variant => Self::$variant),* }
            }
        }

        impl From<$name> for i32 {
            fn from(value: $name) -> Self {
                v1::$name::from(value).into()
            }
        }

        impl TryFrom<i32> for $name {
            type Error = ();

            fn try_from(number: i32) -> Result<Self, ()> {
                [$(Self::$variant),*].into_iter().find(|it| i32::from(*it) == number).ok_or(())
            }
        }

        /// The value's name in the public API, without its prefix.
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let prefix = v1::$name::Unspecified.as_str_name().trim_end_matches("UNSPECIFIED");
                f.write_str(v1::$name::from(*self).as_str_name().trim_start_matches(prefix))
            }
        }
    )*};
}

enums! {
    BudgetPeriod as "budget_period" { Day, Month }
    BudgetState as "budget_state" { Within, Near, Reached }
    EndReason as "end_reason" { Released, Expired, Revoked, Failed, Lost }
    EnvironmentState as "environment_state" { Active, Deleting }
    KeepMode as "keep_mode" { Stopped, Running, Frozen }
    LeaseState as "lease_state" { Acquiring, Active, Ended }
    Origin as "lease_origin" { Created, Pool, Resumed, Replaced }
    ResourceKind as "resource_kind" { Sandbox, Template }
    ResourceState as "resource_state" {
        Creating, Leased, Parking, Idle, Ready, PendingCleanup, Unconfirmed, Destroyed, Abandoned
    }
    Role as "key_role" { Caller, Admin, Operator }
}
