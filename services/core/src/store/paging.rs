//! Filtered lists that page by a key, so that a page costs the same however deep it is.

use std::fmt::Display;

use sqlx::postgres::PgRow;
use sqlx::{Encode, FromRow, PgPool, Postgres, QueryBuilder, Type};

use crate::error::Result;

/// Which page is wanted: up to `size` rows that come after the one with the key `after`.
pub(crate) struct Page<K> {
    pub(crate) size: usize,
    pub(crate) after: Option<K>,
}

pub(crate) struct Listing<T> {
    pub(crate) items: Vec<T>,
    /// Empty on the last page.
    pub(crate) next_page_token: String,
}

impl<T> Listing<T> {
    /// The items in another form, and the next page's token.
    pub(crate) fn convert<U: From<T>>(self) -> (Vec<U>, String) {
        (self.items.into_iter().map(U::from).collect(), self.next_page_token)
    }
}

/// The key by which a list is ordered.
pub(super) enum Order {
    Ascending(&'static str),
    Descending(&'static str),
}

/// A query to which conditions are added. SQL is always static, and values are always bound.
pub(super) struct Select(QueryBuilder<Postgres>);

impl Select {
    /// `sql` must end in a WHERE clause.
    pub(super) fn new(sql: &'static str) -> Self {
        Self(QueryBuilder::new(sql))
    }

    pub(super) fn and(mut self, applies: bool, condition: &'static str) -> Self {
        if applies {
            self.0.push(" AND ").push(condition);
        }
        self
    }

    /// Adds `condition (value)` if there is a value.
    pub(super) fn filter<'v, V>(mut self, condition: &'static str, value: Option<V>) -> Self
    where
        V: Encode<'v, Postgres> + Type<Postgres>,
    {
        if let Some(value) = value {
            self.0.push(" AND ").push(condition).push(" (").push_bind(value).push(")");
        }
        self
    }

    pub(super) async fn page<K, T>(
        mut self,
        pool: &PgPool,
        order: Order,
        page: Page<K>,
        key: fn(&T) -> K,
    ) -> Result<Listing<T>>
    where
        K: for<'k> Encode<'k, Postgres> + Type<Postgres> + Display,
        T: for<'r> FromRow<'r, PgRow> + Send + Unpin,
    {
        let (column, beyond, direction) = match order {
            Order::Ascending(column) => (column, " > ", " ASC"),
            Order::Descending(column) => (column, " < ", " DESC"),
        };
        if let Some(after) = page.after {
            self.0.push(" AND ").push(column).push(beyond).push_bind(after);
        }
        // One more row than wanted shows whether there is a next page.
        self.0.push(" ORDER BY ").push(column).push(direction);
        self.0.push(" LIMIT ").push_bind(page.size as i64 + 1);
        let mut items: Vec<T> = self.0.build_query_as().fetch_all(pool).await?;
        let has_more = items.len() > page.size;
        items.truncate(page.size);
        let last = items.last().filter(|_| has_more);
        Ok(Listing {
            next_page_token: last.map(|it| key(it).to_string()).unwrap_or_default(),
            items,
        })
    }
}
