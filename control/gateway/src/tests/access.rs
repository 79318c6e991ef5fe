//! These tests check authentication, and which RPCs each role may call.

use std::collections::BTreeMap;

use super::*;

/// Calls every RPC about the sandbox `box` in the workspace `ours`, and returns the status codes by
/// lower-case RPC name.
///
/// The requests are chosen so that `box` and its token survive even if every call is allowed.
async fn call_every_rpc(client: &Client) -> BTreeMap<String, Code> {
    let mut codes = BTreeMap::new();
    let ours = || "ours".to_owned();
    let listing = || Listing {
        workspace: ours(),
        ..Listing::default()
    };
    let which = || Which {
        workspace: ours(),
        sandbox: "box".into(),
        version: 0,
    };
    macro_rules! call_each {
        ($($call:ident: $request:expr,)*) => {$(
            let code = call!(client, $call, $request).map_or_else(|error| error.code(), |_| Code::Ok);
            codes.insert(stringify!($call).replace('_', ""), code);
        )*};
    }
    call_each! {
        who_am_i: Empty {},
        create_workspace: by_name("new"),
        delete_workspace: by_name("new"),
        list_workspaces: listing(),
        create_token: NewToken { workspace: ours(), role: Role::User.into(), label: String::new() },
        list_tokens: listing(),
        revoke_token: by_name("0"),
        create_template: template("ours", "t"),
        get_template: named("ours", "t"),
        list_templates: listing(),
        delete_template: named("ours", "t"),
        enroll: enrollment("ours", "new"),
        list_sandboxes: listing(),
        delete_sandbox: named("ours", "new"),
        push_policy: Push { workspace: ours(), text: "version: 1".into(), ..Push::default() },
        rollback_policy: which(),
        get_policy: which(),
        list_revisions: History { workspace: ours(), ..History::default() },
        list_outcomes: named("ours", "box"),
        read_logs: LogQuery { workspace: ours(), ..LogQuery::default() },
        list_proposals: listing(),
        get_proposal: named("ours", "p"),
        decide_proposal: Decision { workspace: ours(), id: "p".into(), ..Decision::default() },
        offer_proposals: Offer::default(),
        watch: Watching::default(),
        report_status: Report { sequence: 1, state: State::Running.into(), ..Report::default() },
        push_logs: LogBatch { lines: vec!["{}".into()], dropped: 0 },
    }
    codes
}

/// Turns a space-separated list of RPC names into the keys that [`call_every_rpc`] uses.
fn sorted_names(list: &str) -> Vec<String> {
    let mut names: Vec<_> = list.split_whitespace().map(str::to_lowercase).collect();
    names.sort();
    names
}

/// Returns the name of every RPC in `gateway.proto`, so that a new RPC cannot go untested.
fn all_rpc_names() -> Vec<String> {
    let lines = include_str!("../../../../proto/gateway.proto").lines();
    let names: Vec<_> = lines
        .filter_map(|line| line.trim().strip_prefix("rpc ")?.split('(').next())
        .collect();
    sorted_names(&names.join(" "))
}

#[tokio::test]
async fn each_rpc_is_allowed_only_for_its_roles() {
    let (_directory, gateway) = start(&[]).await;
    let token = async |workspace: &str, role: Role| {
        let request = NewToken {
            workspace: workspace.into(),
            role: role.into(),
            label: String::new(),
        };
        call!(gateway.admin, create_token, request).unwrap()
    };
    for name in ["ours", "theirs"] {
        call!(gateway.admin, create_workspace, by_name(name)).unwrap();
    }

    let supervisor = "WhoAmI Watch ReportStatus PushLogs OfferProposals";
    let user = "WhoAmI CreateTemplate GetTemplate ListTemplates DeleteTemplate \
                Enroll ListSandboxes DeleteSandbox ListOutcomes ReadLogs \
                PushPolicy RollbackPolicy GetPolicy ListRevisions \
                ListProposals GetProposal DecideProposal";
    let admin = format!(
        "{user} CreateWorkspace DeleteWorkspace ListWorkspaces \
         CreateToken ListTokens RevokeToken"
    );
    // Enrolment issues a supervisor's token. A supervisor may get only its own sandbox's policy,
    // and the request names `box` in `ours`. Tokens from `theirs` keep only the RPCs that name no
    // workspace.
    let tokens_and_allowed_rpcs = [
        (
            gateway.enroll("ours", "box").await,
            format!("{supervisor} GetPolicy"),
        ),
        (gateway.enroll("ours", "neighbour").await, supervisor.into()),
        (gateway.enroll("theirs", "box").await, supervisor.into()),
        (token("ours", Role::User).await, user.into()),
        (token("theirs", Role::User).await, "WhoAmI".into()),
        (token("ours", Role::Enroller).await, "WhoAmI Enroll".into()),
        (token("theirs", Role::Enroller).await, "WhoAmI".into()),
        (token(IMPLIED_WORKSPACE, Role::Admin).await, admin),
    ];

    for (issued, allowed) in tokens_and_allowed_rpcs {
        let client = gateway.client(&issued.secret);
        let token = issued.token.unwrap();
        let mut codes = call_every_rpc(&client).await;
        assert_eq!(
            Vec::from_iter(codes.keys().cloned()),
            all_rpc_names(),
            "an RPC is not tested"
        );

        codes.retain(|_, code| *code != Code::PermissionDenied);
        assert_eq!(
            Vec::from_iter(codes.keys().cloned()),
            sorted_names(&allowed),
            "{token:?}"
        );
        // An allowed call may still fail, as when it names something that does not exist.
        let expected_codes = [Code::Ok, Code::NotFound, Code::FailedPrecondition];
        assert!(
            codes.values().all(|code| expected_codes.contains(code)),
            "{codes:?}"
        );

        call!(gateway.admin, revoke_token, by_name(&token.id)).unwrap();
        assert!(
            call_every_rpc(&client)
                .await
                .values()
                .all(|code| *code == Code::Unauthenticated),
            "{token:?}"
        );
    }

    // Every real secret starts with `weir_`, so the second is a prefix with nothing after it.
    for secret in ["", "weir_", "hunter2"] {
        assert!(
            call_every_rpc(&gateway.client(secret))
                .await
                .values()
                .all(|code| *code == Code::Unauthenticated)
        );
    }
}

#[tokio::test]
async fn an_enroller_cannot_take_a_name_that_is_in_use() {
    let (_directory, gateway) = start(&[]).await;
    let request = NewToken {
        role: Role::Enroller.into(),
        ..NewToken::default()
    };
    let enroller = gateway.client(&call!(gateway.admin, create_token, request).unwrap().secret);
    call!(enroller, enroll, enrollment(IMPLIED_WORKSPACE, "box")).unwrap();
    assert_fails(
        call!(enroller, enroll, enrollment(IMPLIED_WORKSPACE, "box")),
        Code::AlreadyExists,
        "box",
    );
}

#[tokio::test]
async fn revoking_a_token_ends_its_stream_on_another_replica() {
    let (directory, first) = start(&[]).await;
    let second = TestGateway::start_in(&directory, &[]).await;
    let secret = first.enroll(IMPLIED_WORKSPACE, "box").await;
    let supervisor = second.client(&secret.secret);
    let mut updates = call!(supervisor, watch, Watching::default()).unwrap();
    // A watch starts with the current state, which is empty because no policy has been pushed.
    assert_eq!(updates.message().await.unwrap(), Some(Update::default()));
    call!(
        first.admin,
        revoke_token,
        by_name(&secret.token.unwrap().id)
    )
    .unwrap();
    assert_eq!(
        updates.message().await.unwrap_err().code(),
        Code::Unauthenticated
    );
}

#[tokio::test]
async fn the_store_holds_no_secret_and_another_fleets_gateway_is_not_trusted() {
    let (directory, ours) = start(&[]).await;
    let (_their_directory, theirs) = start(&[]).await;
    let secret = ours.enroll(IMPLIED_WORKSPACE, "box").await.secret;
    let files = std::fs::read_dir(&directory)
        .unwrap()
        .map(|entry| std::fs::read(entry.unwrap().path()).unwrap());
    let stored = String::from_utf8_lossy(&files.collect::<Vec<_>>().concat()).into_owned();
    // The store keeps only a secret's hash. Finding it shows that the right files were searched.
    assert!(stored.contains(&crate::text::sha256_hex(secret.as_bytes())));
    assert!(!stored.contains(secret.strip_prefix("weir_").unwrap()));

    // Each store has its own CA, and a client trusts only the one in its gateway file.
    let mut access = ours.access.clone();
    access.address = theirs.address.to_string();
    let client = Client::new(&access, &Limits::default()).unwrap();
    assert_fails(
        call!(client, who_am_i, Empty {}),
        Code::Unavailable,
        "certificate",
    );

    // A client skips the untrusted gateway if its list also has a trusted one.
    access.address += &format!(", {}", ours.address);
    let client = Client::new(&access, &Limits::default()).unwrap();
    assert_eq!(
        call!(client, who_am_i, Empty {}).unwrap().role(),
        Role::Admin
    );
}
