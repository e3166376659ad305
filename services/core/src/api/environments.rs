//! `EnvironmentService`.

use std::sync::Arc;
use std::time::Duration;

use leasehold_proto::v1::environment_service_server::EnvironmentService;
use leasehold_proto::v1::{self, *};
use leasehold_settings::{Cores, Settings};
use leasehold_transport::json;
use serde_json::{Map, Value};
use tonic::Request;

use super::call::Call;
use super::settings::{self, parse_settings};
use super::{Api, Reply, or_empty, paging, parse, reply};
use crate::error::{Error, Reason, Result};
use crate::operations::deletion::{Consent, blockers};
use crate::policy::recipes;
use crate::store::environments::{Environment, Prices, Spec};
use crate::store::placement::Choices;
use crate::timestamps::encode;

const DEFAULT_TTL: Duration = Duration::from_secs(15 * 60);
const DEFAULT_MAX_TTL: Duration = Duration::from_secs(24 * 60 * 60);
const DEFAULT_KEEP_DURATION: Duration = Duration::from_secs(24 * 60 * 60);
const DEFAULT_MAX_SNAPSHOTS: i32 = 20;
const DEFAULT_MAX_SNAPSHOT_TTL: Duration = Duration::from_hours(7 * 24);
const MAX_WARM_POOL_SIZE: i32 = 10_000;
const MAX_CONFIG_LEN: usize = 64 * 1024;
const MAX_LIST_LEN: usize = 100;
const MAX_CONFIG_DEPTH: usize = 16;

impl Api {
    async fn environment(&self, call: &Call, tenant: &str, name: &str) -> Result<Environment> {
        let (tenant, name) = (call.tenant(tenant)?, parse::name("name", name)?);
        Ok(Arc::unwrap_or_clone(self.store.environment(&tenant, &name).await?))
    }
}

#[tonic::async_trait]
impl EnvironmentService for Api {
    async fn create_environment(
        &self,
        request: Request<CreateEnvironmentRequest>,
    ) -> Reply<CreateEnvironmentResponse> {
        let (call, request) = Call::split(request)?;
        let (tenant, name) = (call.tenant(&request.tenant)?, parse::name("name", &request.name)?);
        let spec = parse_spec(request.spec.unwrap_or_default())?;
        let environment = self.environments.create(&call.caller, &tenant, &name, spec).await?;
        reply(CreateEnvironmentResponse { environment: Some(environment.into()) })
    }

    async fn validate_environment(
        &self,
        request: Request<ValidateEnvironmentRequest>,
    ) -> Reply<ValidateEnvironmentResponse> {
        let (call, request) = Call::split(request)?;
        let tenant = call.tenant(&request.tenant)?;
        let mut spec = parse_spec(request.spec.unwrap_or_default())?;
        self.environments.check_new(&tenant, &mut spec).await?;
        reply(ValidateEnvironmentResponse { spec: Some(spec.into()) })
    }

    async fn get_environment(
        &self,
        request: Request<GetEnvironmentRequest>,
    ) -> Reply<GetEnvironmentResponse> {
        let (call, request) = Call::split(request)?;
        let environment = self.environment(&call, &request.tenant, &request.name).await?;
        reply(GetEnvironmentResponse { environment: Some(environment.into()) })
    }

    async fn list_environments(
        &self,
        request: Request<ListEnvironmentsRequest>,
    ) -> Reply<ListEnvironmentsResponse> {
        let (call, request) = Call::split(request)?;
        let (tenant, page) = (
            call.tenant_filter(&request.tenant)?,
            paging::request(request.page_size, &request.page_token)?,
        );
        let listing = self.store.list_environments(tenant, page).await?;
        let (environments, next_page_token) = paging::respond(listing, |it| it.id);
        reply(ListEnvironmentsResponse { environments, next_page_token })
    }

    async fn update_environment(
        &self,
        request: Request<UpdateEnvironmentRequest>,
    ) -> Reply<UpdateEnvironmentResponse> {
        let (call, request) = Call::split(request)?;
        let (tenant, name) = (call.tenant(&request.tenant)?, parse::name("name", &request.name)?);
        let patch = request.spec.unwrap_or_default();
        let fields = parse::update_mask(request.update_mask, &fields_set_in(&patch))?;
        let edit = |old: &Spec| parse_spec(patched(old.clone().into(), &patch, &fields));
        let cleans_up_kept = request.retire_kept_sandboxes;
        let edited = self
            .environments
            .update(&call.caller, &tenant, &name, &fields, cleans_up_kept, edit)
            .await?;
        reply(UpdateEnvironmentResponse {
            environment: Some(edited.environment.into()),
            outdated_kept_sandboxes: edited.outdated_left,
            retired_kept_sandboxes: edited.outdated_cleaned_up,
        })
    }

    async fn probe_environment(
        &self,
        request: Request<ProbeEnvironmentRequest>,
    ) -> Reply<ProbeEnvironmentResponse> {
        let (call, request) = Call::split(request)?;
        let environment = self.environment(&call, &request.tenant, &request.name).await?;
        let probed = self.environments.probe(&environment.revision).await.and_then(|provider| {
            Ok((
                recipes::resolve(&environment.revision.spec, &provider, &Choices::default())?,
                provider,
            ))
        });
        reply(match probed {
            Ok((recipe, provider)) => ProbeEnvironmentResponse {
                ok: true,
                problem: String::new(),
                capabilities: provider.capability_names(),
                enforcement: Arc::unwrap_or_clone(provider.enforcement),
                settings: settings::by_name(&recipe.settings),
                worker: provider.worker,
            },
            Err(error) if error.reason == Reason::DatabaseUnavailable => return Err(error.into()),
            Err(error) => {
                ProbeEnvironmentResponse { problem: error.summary(), ..Default::default() }
            }
        })
    }

    async fn get_delete_impact(
        &self,
        request: Request<GetDeleteImpactRequest>,
    ) -> Reply<GetDeleteImpactResponse> {
        let (call, request) = Call::split(request)?;
        let environment = self.environment(&call, &request.tenant, &request.name).await?;
        let contents = self.store.environment_contents(environment.id).await?;
        let blockers = blockers(&contents, Consent::default());
        reply(GetDeleteImpactResponse { blockers, warm_pool_sandboxes: contents.pool.count })
    }

    async fn delete_environment(
        &self,
        request: Request<DeleteEnvironmentRequest>,
    ) -> Reply<DeleteEnvironmentResponse> {
        let (call, request) = Call::split(request)?;
        let environment = self.environment(&call, &request.tenant, &request.name).await?;
        let DeleteEnvironmentRequest {
            revoke_leases, destroy_sandboxes, destroy_templates, ..
        } = request;
        let consent = Consent { revoke_leases, destroy_sandboxes, destroy_templates };
        self.deletions.delete(&call.caller, &environment, consent, call.deadline).await?;
        reply(DeleteEnvironmentResponse {})
    }
}

/// Defines what an update mask can name. The patterns have no `..`, so a new field cannot be missed.
macro_rules! updatable {
    ($($field:ident),*) => {
        fn fields_set_in(spec: &EnvironmentSpec) -> Vec<(&'static str, bool)> {
            let EnvironmentSpec { $($field),* } = spec;
            let unset = EnvironmentSpec::default();
            vec![$((stringify!($field), *$field != unset.$field)),*]
        }

        fn patched(mut spec: EnvironmentSpec, patch: &EnvironmentSpec, fields: &[&str]) -> EnvironmentSpec {
            $(if fields.contains(&stringify!($field)) {
                spec.$field.clone_from(&patch.$field);
            })*
            spec
        }
    };
}

updatable!(
    provider,
    config,
    secrets,
    secret_env,
    default_ttl,
    max_ttl,
    keep_duration,
    max_sandboxes,
    warm_pool_size,
    template_id,
    protected,
    image,
    cpu,
    memory,
    disk,
    egress,
    env,
    allowed_images,
    template_environments,
    max_snapshots,
    max_snapshot_ttl,
    sleep_after,
    price_per_hour,
    price_per_cpu_hour,
    price_per_gib_hour
);

fn parse_spec(spec: EnvironmentSpec) -> Result<Spec> {
    let default_ttl = parse::duration("default_ttl", spec.default_ttl)?;
    let max_ttl = parse::duration("max_ttl", spec.max_ttl)?.unwrap_or(DEFAULT_MAX_TTL);
    if default_ttl.is_some_and(|ttl| ttl > max_ttl) {
        return Err(Error::invalid("default_ttl", "is longer than max_ttl; set both"));
    }
    if !(0..=MAX_WARM_POOL_SIZE).contains(&spec.warm_pool_size) {
        return Err(Error::invalid(
            "warm_pool_size",
            format!("must be from 0 to {MAX_WARM_POOL_SIZE}"),
        ));
    }
    let pattern = |it: &String| it.parse().map_err(|why| Error::invalid("allowed_images", why));
    let environment = |it: &String| parse::name("template_environments", it);
    Ok(Spec {
        settings: parse_settings!(spec)?,
        env: settings::env(spec.env)?,
        allowed_images: parse_list("allowed_images", &spec.allowed_images, pattern)?,
        template_environments: parse_list(
            "template_environments",
            &spec.template_environments,
            environment,
        )?,
        provider: parse::name("provider", &spec.provider)?,
        config: parse_config(spec.config.unwrap_or_default())?,
        secrets: parse::secret_names("secrets", spec.secrets)?,
        secret_env: parse::secret_env(spec.secret_env)?,
        default_ttl: default_ttl.unwrap_or(DEFAULT_TTL.min(max_ttl)),
        max_ttl,
        keep_duration: parse::duration("keep_duration", spec.keep_duration)?
            .unwrap_or(DEFAULT_KEEP_DURATION),
        max_sandboxes: parse::quota("max_sandboxes", spec.max_sandboxes)?,
        warm_pool_size: spec.warm_pool_size,
        template_id: parse::optional_id("template_id", &spec.template_id)?,
        protected: spec.protected,
        max_snapshots: match spec.max_snapshots.unwrap_or(DEFAULT_MAX_SNAPSHOTS) {
            ..0 => return Err(Error::invalid("max_snapshots", "must not be negative")),
            max => max,
        },
        max_snapshot_ttl: parse::duration("max_snapshot_ttl", spec.max_snapshot_ttl)?
            .unwrap_or(DEFAULT_MAX_SNAPSHOT_TTL),
        sleep_after: settings::sleep_after(spec.sleep_after)?,
        prices: Prices {
            sandbox: parse::money("price_per_hour", spec.price_per_hour)?,
            cpu: parse::money("price_per_cpu_hour", spec.price_per_cpu_hour)?,
            gib: parse::money("price_per_gib_hour", spec.price_per_gib_hour)?,
        },
    })
}

fn parse_list<T>(
    field: &str,
    items: &[String],
    parse: impl Fn(&String) -> Result<T>,
) -> Result<Vec<T>> {
    if items.len() > MAX_LIST_LEN {
        return Err(Error::invalid(field, format!("has more than {MAX_LIST_LEN} entries")));
    }
    items.iter().map(parse).collect()
}

fn parse_config(config: prost_types::Struct) -> Result<Map<String, Value>> {
    fn check(value: &Value, depth: usize) -> Result<()> {
        let check_text = |text: &str| parse::bounded("config", text, MAX_CONFIG_LEN);
        match value {
            _ if depth > MAX_CONFIG_DEPTH => Err(Error::invalid(
                "config",
                format!("is nested more than {MAX_CONFIG_DEPTH} deep"),
            )),
            Value::String(text) => check_text(text),
            Value::Array(items) => items.iter().try_for_each(|item| check(item, depth + 1)),
            Value::Object(object) => object
                .iter()
                .try_for_each(|(key, item)| check_text(key).and(check(item, depth + 1))),
            Value::Null | Value::Bool(_) | Value::Number(_) => Ok(()),
        }
    }
    let config = json::from_struct(config);
    let whole = Value::from(config.clone());
    check(&whole, 0)?;
    parse::bounded("config", &whole.to_string(), MAX_CONFIG_LEN)?;
    Ok(config)
}

impl From<Spec> for EnvironmentSpec {
    fn from(spec: Spec) -> Self {
        let Settings { image, cpu, memory, disk, egress } = spec.settings;
        Self {
            provider: spec.provider,
            config: Some(json::to_struct(spec.config)),
            secrets: spec.secrets,
            secret_env: spec.secret_env,
            default_ttl: spec.default_ttl.try_into().ok(),
            max_ttl: spec.max_ttl.try_into().ok(),
            keep_duration: spec.keep_duration.try_into().ok(),
            max_sandboxes: spec.max_sandboxes.unwrap_or(0),
            warm_pool_size: spec.warm_pool_size,
            template_id: or_empty(spec.template_id),
            protected: spec.protected,
            image: or_empty(image),
            cpu: cpu.map_or(0.0, Cores::get),
            memory: or_empty(memory),
            disk: or_empty(disk),
            egress: egress.map(|it| it.to_list()).unwrap_or_default(),
            env: spec.env,
            allowed_images: spec.allowed_images.iter().map(ToString::to_string).collect(),
            template_environments: spec.template_environments,
            max_snapshots: Some(spec.max_snapshots),
            max_snapshot_ttl: spec.max_snapshot_ttl.try_into().ok(),
            sleep_after: spec.sleep_after.and_then(|it| it.try_into().ok()),
            price_per_hour: spec.prices.sandbox,
            price_per_cpu_hour: spec.prices.cpu,
            price_per_gib_hour: spec.prices.gib,
        }
    }
}

impl From<Environment> for v1::Environment {
    fn from(Environment { name, state, created_at, revision, .. }: Environment) -> Self {
        Self {
            name,
            tenant: revision.tenant,
            state: state.into(),
            revision: revision.number,
            spec: Some(revision.spec.into()),
            account: or_empty(revision.validation.account),
            create_time: Some(encode(created_at)),
            update_time: Some(encode(revision.created_at)),
        }
    }
}
