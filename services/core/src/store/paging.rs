//! Filtered lists that page by a key, so that a page costs the same however deep it is.

use std::fmt::Display;

use sqlx::postgres::PgRow;
use sqlx::{Encode, FromRow, PgPool, Postgres, QueryBuilder, Type};

use crate::error::Result;

/// Two more items of any kind on top of this are still under the 4 MiB that gRPC clients accept.
const MAX_PAGE_BYTES: usize = 3 << 20;

/// Which page is wanted: up to `size` rows that come after the one with the key `after`.
pub(crate) struct Page<K> {
    pub(crate) size: usize,
    pub(crate) after: Option<K>,
}

pub(crate) struct Listing<T> {
    pub(crate) items: Vec<T>,
    /// Empty on the last page.
    pub(crate) next_page_token: String,
    /// The token of the page that begins after an item.
    token_after: Box<dyn Fn(&T) -> String + Send + Sync>,
}

impl<K> Page<K> {
    /// One more row than wanted shows whether there is a next page.
    pub(super) fn limit(&self) -> i64 {
        self.size as i64 + 1
    }
}

impl<T: 'static> Listing<T> {
    /// `items` were read up to the page's [`limit`](Page::limit).
    pub(super) fn new<K: Display + 'static>(
        mut items: Vec<T>,
        page: &Page<K>,
        key: fn(&T) -> K,
    ) -> Self {
        let has_more = items.len() > page.size;
        items.truncate(page.size);
        let last = items.last().filter(|_| has_more);
        Self {
            next_page_token: last.map(|it| key(it).to_string()).unwrap_or_default(),
            items,
            token_after: Box::new(move |it| key(it).to_string()),
        }
    }

    /// As many of the items as fit in a message, and the next page's token.
    pub(crate) fn convert<U: From<T> + prost::Message>(self) -> (Vec<U>, String) {
        let (mut messages, mut size, mut items) =
            (Vec::new(), 0, self.items.into_iter().peekable());
        while let Some(item) = items.next() {
            let token = (size > MAX_PAGE_BYTES && items.peek().is_some())
                .then(|| (self.token_after)(&item));
            let message = U::from(item);
            size += message.encoded_len();
            messages.push(message);
            if let Some(token) = token {
                return (messages, token);
            }
        }
        (messages, self.next_page_token)
    }
}

/// The key by which a list is ordered.
pub(super) enum SortBy {
    Ascending(&'static str),
    Descending(&'static str),
}

/// A list of a small table, to which conditions are added. SQL is always static, and values are always bound.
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
        order: SortBy,
        page: Page<K>,
        key: fn(&T) -> K,
    ) -> Result<Listing<T>>
    where
        K: for<'k> Encode<'k, Postgres> + Type<Postgres> + Display + 'static,
        T: for<'r> FromRow<'r, PgRow> + Send + Unpin + 'static,
    {
        let (column, beyond, direction) = match order {
            SortBy::Ascending(column) => (column, " > ", " ASC"),
            SortBy::Descending(column) => (column, " < ", " DESC"),
        };
        if let Some(after) = &page.after {
            self.0.push(" AND ").push(column).push(beyond).push_bind(after);
        }
        self.0.push(" ORDER BY ").push(column).push(direction);
        self.0.push(" LIMIT ").push_bind(page.limit());
        Ok(Listing::new(self.0.build_query_as().fetch_all(pool).await?, &page, key))
    }
}
