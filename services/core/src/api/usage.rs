//! `UsageService`.

use leasehold_proto::v1::usage_service_server::UsageService;
use leasehold_proto::v1::{self, *};
use time::{Duration, OffsetDateTime};
use tonic::Request;

use super::call::Call;
use super::{Api, Reply, paging, parse, reply};
use crate::error::{Error, Result};
use crate::policy::usage::period;
use crate::store::budgets::{Budget, BudgetKey};
use crate::store::usage::{Group, Grouping, Query, Usage};
use crate::timestamps::encode;

const DEFAULT_ROWS: usize = 1000;
/// They fit in the 4 MiB that gRPC clients accept.
const MAX_ROWS: usize = 5000;
/// Below this share of the total, what is in no row is only rounding.
const NOISE: f64 = 1e-9;

#[tonic::async_trait]
impl UsageService for Api {
    async fn get_usage(&self, request: Request<GetUsageRequest>) -> Reply<GetUsageResponse> {
        let (call, request) = Call::split(request)?;
        let (start, end) = (
            parse::time("start_time", request.start_time)?,
            parse::time("end_time", request.end_time)?,
        );
        if end.is_some() && start > end {
            return Err(Error::invalid("end_time", "is before start_time").into());
        }
        let length = start.map(|start| end.unwrap_or_else(OffsetDateTime::now_utc) - start);
        let query = Query {
            tenant: call.tenant_filter(&request.tenant)?,
            environment: parse::optional_name("environment", &request.environment)?,
            grouping: grouping(&request.group_by, length)?,
            limit: match usize::try_from(request.limit) {
                Ok(0) => DEFAULT_ROWS,
                Ok(limit) => limit.min(MAX_ROWS),
                Err(_) => return Err(Error::invalid("limit", "must not be negative").into()),
            },
        };
        let report = self
            .store
            .usage(&query, |grouping, clock| period((start, end), grouping, clock))
            .await?;
        let seconds = |usage: &Usage| usage.0.iter().map(|[seconds, ..]| seconds).sum::<f64>();
        let is_real = |rest: &Usage| {
            query.grouping != Grouping::None
                && seconds(rest) > (NOISE * seconds(&report.total)).max(1e-4)
        };
        reply(GetUsageResponse {
            start_time: Some(encode(report.period.start)),
            end_time: Some(encode(report.period.end)),
            rest: Some(report.rest()).filter(is_real).map(Into::into),
            total: Some(report.total.into()),
            truncated: report.is_truncated,
            rows: report.groups.into_iter().map(Into::into).collect(),
        })
    }

    async fn set_budget(&self, request: Request<SetBudgetRequest>) -> Reply<SetBudgetResponse> {
        let (call, request) = Call::split(request)?;
        let key = budget_key(&call, &request.tenant, &request.environment, request.period)?;
        if request.amount <= 0.0 {
            return Err(Error::invalid(
                "amount",
                "must be more than zero; for no limit, remove the budget",
            )
            .into());
        }
        let budget =
            self.budgets.set(&call.caller, key, parse::money("amount", request.amount)?).await?;
        reply(SetBudgetResponse { budget: Some(budget.into()) })
    }

    async fn list_budgets(
        &self,
        request: Request<ListBudgetsRequest>,
    ) -> Reply<ListBudgetsResponse> {
        let (call, request) = Call::split(request)?;
        let (tenant, page) = (
            call.tenant_filter(&request.tenant)?,
            paging::request(request.page_size, &request.page_token)?,
        );
        let listing = self.store.list_budgets(tenant.as_deref(), page).await?;
        let (budgets, next_page_token) = paging::respond(listing, Budget::page_key);
        reply(ListBudgetsResponse { budgets, next_page_token })
    }

    async fn delete_budget(
        &self,
        request: Request<DeleteBudgetRequest>,
    ) -> Reply<DeleteBudgetResponse> {
        let (call, request) = Call::split(request)?;
        let key = budget_key(&call, &request.tenant, &request.environment, request.period)?;
        self.budgets.delete(&call.caller, key).await?;
        reply(DeleteBudgetResponse {})
    }
}

/// `length` is that of the period, if it has a start.
fn grouping(text: &str, length: Option<Duration>) -> Result<Grouping> {
    parse::bounded("group_by", text, 512)?;
    Ok(match text {
        "" => Grouping::None,
        "tenant" => Grouping::Tenant,
        "environment" => Grouping::Environment,
        "day" => Grouping::Step(Duration::DAY),
        "hour" => Grouping::Step(Duration::HOUR),
        "minute" if length.is_some_and(|it| it <= Duration::DAY + Duration::MINUTE) => {
            Grouping::Step(Duration::MINUTE)
        }
        "minute" => {
            return Err(Error::invalid(
                "group_by",
                "can be minute only for a period of at most a day; give a start, as with --since 1h",
            ));
        }
        "holder" => Grouping::Dimension(text.into()),
        _ if text.strip_prefix("label:").is_some_and(|key| !key.is_empty()) => {
            Grouping::Dimension(text.into())
        }
        _ => {
            return Err(Error::invalid(
                "group_by",
                "must be tenant, environment, holder, label:KEY, day, hour or minute",
            ));
        }
    })
}

fn budget_key(call: &Call, tenant: &str, environment: &str, period: i32) -> Result<BudgetKey> {
    Ok(BudgetKey {
        tenant: call.tenant(tenant)?,
        environment: parse::optional_name("environment", environment)?.unwrap_or_default(),
        period: parse::required("period", parse::choice("period", period)?)?,
    })
}

/// Sums of floats differ in their last digits with their order.
fn rounded(value: f64, places: i32) -> f64 {
    (value.max(0.0) * 10_f64.powi(places)).round() / 10_f64.powi(places)
}

impl From<Usage> for v1::Usage {
    fn from(Usage(phases): Usage) -> Self {
        let [leased, idle, owed] = phases.map(|[seconds, cpu, gib, cost]| {
            Some(UsageAmounts {
                sandbox_seconds: rounded(seconds, 6),
                cpu_seconds: rounded(cpu, 6),
                gib_seconds: rounded(gib, 6),
                cost: rounded(cost, 9),
            })
        });
        Self { leased, idle, owed }
    }
}

impl From<Group> for UsageRow {
    fn from(Group { tenant, name, start, usage }: Group) -> Self {
        Self { tenant, name, start_time: start.map(encode), usage: Some(usage.into()) }
    }
}

impl From<Budget> for v1::Budget {
    fn from(Budget { tenant, environment, period, amount, spent, ends_at, state }: Budget) -> Self {
        let (period, state, reset_time) = (period.into(), state.into(), Some(encode(ends_at)));
        Self { tenant, environment, period, amount, spent: rounded(spent, 9), state, reset_time }
    }
}
