//! Flags' variables, and completions in a real shell.

use std::process::Command;

use crate::harness::{Deployment, Outcome, leasehold, scratch};

async fn with(mut command: Command, variables: &[(&str, &str)]) -> Outcome {
    command.envs(variables.iter().copied());
    Outcome::of(command, b"").await
}

fn offline(line: &str) -> Command {
    let mut command = leasehold("/nonexistent".as_ref());
    command.args(line.split(' '));
    command
}

#[tokio::test]
async fn a_variable_stands_for_its_flag_and_the_flag_wins() {
    let (deployment, _local) = Deployment::with_local("").await;
    let variables = [
        ("LEASEHOLD_LEASE_ACQUIRE_TTL", "7m"),
        ("LEASEHOLD_LEASE_ACQUIRE_HOLDER", "variable"),
        ("LEASEHOLD_LEASE_ACQUIRE_LABEL", "a=1,2\nb=3\n"),
        ("LEASEHOLD_LEASE_ACQUIRE_MIN_LIFETIME", ""),
        ("LEASEHOLD_LEASE_RENEW_TTL", "of another command"),
    ];
    let acquire = async |flags: &str| {
        let id = with(deployment.command(&format!("lease acquire local {flags}")), &variables)
            .await
            .ok();
        let lease = deployment.lease(&id).await;
        format!("{} {} {:?}", lease.ttl.unwrap(), lease.holder, lease.labels)
    };
    assert_eq!(acquire("").await, r#"420s variable {"a": "1,2", "b": "3"}"#);
    let lease = acquire("--holder flag --label c=4").await;
    assert_eq!(lease, r#"420s flag {"c": "4"}"#);

    for (value, is_json) in
        [("1", true), ("yes", true), ("0", false), ("false", false), ("", false)]
    {
        let listed =
            with(deployment.command("lease list"), &[("LEASEHOLD_JSON", value)]).await.ok();
        assert_eq!(listed.starts_with('{'), is_json, "{value:?}: {listed}");
    }

    // A switch that is off conflicts with nothing.
    let page = || deployment.command("events --limit 1");
    with(page(), &[("LEASEHOLD_EVENTS_FOLLOW", "0")]).await.ok();
    with(page(), &[("LEASEHOLD_EVENTS_FOLLOW", "1")])
        .await
        .fails_with(&["cannot be used", "LEASEHOLD_EVENTS_FOLLOW is set"]);
}

#[tokio::test]
async fn a_bad_value_is_blamed_on_its_variable() {
    for (variable, flag) in [("LEASEHOLD_LEASE_ACQUIRE_TTL", "--ttl"), ("LEASEHOLD_JSON", "--json")]
    {
        let refused = with(offline("lease acquire local"), &[(variable, "soon")]).await;
        refused.fails_with(&[&format!("{variable} is set, and stands for {flag}")]);
    }
    let refused =
        with(offline("lease acquire local"), &[("LEASEHOLD_LEASE_ACQUIRE_LABEL", "a=1\nb")]).await;
    refused.fails_with(&["NAME=VALUE", "LEASEHOLD_LEASE_ACQUIRE_LABEL"]);
}

#[tokio::test]
async fn help_names_variables_and_never_shows_their_values() {
    let variables = ["LEASEHOLD_DATABASE_URL", "DATABASE_URL", "LEASEHOLD_EXEC_VAR"]
        .map(|it| (it, "a=hunter2\nb=hunter2"));
    for (line, names) in [
        ("serve --help", ["LEASEHOLD_DATABASE_URL", " DATABASE_URL"]),
        ("exec -h", ["LEASEHOLD_EXEC_VAR", "LEASEHOLD_JSON"]),
        ("help lease acquire", ["LEASEHOLD_LEASE_ACQUIRE_NO_WAIT", "LEASEHOLD_ADDR"]),
    ] {
        let help = with(offline(line), &variables).await.ok();
        assert!(
            names.iter().all(|name| help.contains(name)) && !help.contains("hunter2"),
            "{help}"
        );
    }
}

#[tokio::test]
async fn our_database_variable_wins_and_only_it_makes_keys() {
    let mut deployment = Deployment::start().await;
    let url = deployment.postgres.url().to_owned();
    deployment.cores[0].command.env("LEASEHOLD_DATABASE_URL", &url).env("DATABASE_URL", "nonsense");
    deployment.crash_core().await;

    let create = || offline("key create --role operator");
    with(create(), &[("DATABASE_URL", &url)]).await.fails_with(&["there is no server"]);
    let key = with(create(), &[("LEASEHOLD_DATABASE_URL", &url)]).await.ok();
    with(deployment.command("key list"), &[("LEASEHOLD_TOKEN", &key)]).await.ok();
}

#[tokio::test]
async fn the_variables_of_run_reach_neither_its_worker_nor_its_sandbox() {
    let home = scratch();
    let mut run = leasehold(home.path());
    run.args(["run", "--", "env"]);
    let variables = [("LEASEHOLD_RUN_VAR", "A=1\nB=2"), ("LEASEHOLD_TLS_CERT", "/nonexistent")];
    let inside = with(run, &variables).await.ok();
    assert!(
        inside.contains("A=1\n") && inside.contains("B=2") && !inside.contains("LEASEHOLD_RUN"),
        "{inside}"
    );
}

#[tokio::test]
async fn bash_completes_commands_flags_and_values() {
    // What readline does on a tab: it calls the function that is registered for the program.
    let script = r#"source <("$0" completions bash)
        function=$(complete -p leasehold | sed 's/.*-F \([^ ]*\).*/\1/')
        COMP_WORDS=(leasehold "$@") COMP_CWORD=$#
        "$function" leasehold "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[*]}""#;
    for (typed, expected) in [
        ("lea", "lease"),
        ("lease acquire --reu", "--reuse-key"),
        ("key create --role o", "operator"),
    ] {
        let mut bash = Command::new("bash");
        bash.args(["-c", script, env!("CARGO_BIN_EXE_leasehold")]).args(typed.split(' '));
        assert_eq!(Outcome::of(bash, b"").await.ok(), expected);
    }
}
