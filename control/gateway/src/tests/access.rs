//! Who may make each call.

use std::collections::BTreeMap;

use super::*;

/// Makes every call of the contract about the sandbox `box` in the workspace `ours`. Each that is let in fails or
/// succeeds in some way that leaves `box` and its token there.
async fn call_every_rpc(client: &Client) -> BTreeMap<String, Code> {
    let (ours, mut codes) = (|| "ours".to_owned(), BTreeMap::new());
    let listing = || Listing { workspace: ours(), ..Listing::default() };
    let which = || Which { workspace: ours(), sandbox: "box".into(), version: 0 };
    macro_rules! each {
        ($($call:ident: $request:expr,)*) => {$(
            let code = call!(client, $call, $request).map_or_else(|error| error.code(), |_| Code::Ok);
            codes.insert(stringify!($call).replace('_', ""), code);
        )*};
    }
    each! {
        who_am_i: Empty {},
        create_workspace: named("", "new"),
        delete_workspace: named("", "new"),
        list_workspaces: listing(),
        create_token: NewToken { workspace: ours(), role: Role::User.into(), label: String::new() },
        list_tokens: listing(),
        revoke_token: named("", "0"),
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

fn sorted_names(list: &str) -> Vec<String> {
    let mut sorted_names: Vec<_> = list.split_whitespace().map(str::to_lowercase).collect();
    sorted_names.sort();
    sorted_names
}

#[tokio::test]
async fn each_rpc_is_allowed_only_for_its_roles() {
    let (_directory, gateway) = start(&[]).await;
    let token = async |workspace: &str, role: Role| {
        let new = NewToken { workspace: workspace.into(), role: role.into(), label: String::new() };
        call!(gateway.admin, create_token, new).unwrap()
    };
    for name in ["ours", "theirs"] {
        call!(gateway.admin, create_workspace, named("", name)).unwrap();
    }
    let contract = include_str!("../../../../proto/gateway.proto").lines();
    let all = contract.filter_map(|line| line.trim().strip_prefix("rpc ")?.split('(').next()).collect::<Vec<_>>();
    let own = "WhoAmI Watch ReportStatus PushLogs OfferProposals";
    let user = "WhoAmI CreateTemplate GetTemplate ListTemplates DeleteTemplate Enroll ListSandboxes DeleteSandbox \
                PushPolicy RollbackPolicy GetPolicy ListRevisions ListOutcomes ReadLogs \
                ListProposals GetProposal DecideProposal";
    let admin = format!("{user} CreateWorkspace DeleteWorkspace ListWorkspaces CreateToken ListTokens RevokeToken");

    let holders = [
        (gateway.enroll("ours", "box").await, format!("{own} GetPolicy")),
        (gateway.enroll("ours", "neighbour").await, own.into()),
        (gateway.enroll("theirs", "box").await, own.into()),
        (token("ours", Role::User).await, user.into()),
        (token("theirs", Role::User).await, "WhoAmI".into()),
        (token("ours", Role::Enroller).await, "WhoAmI Enroll".into()),
        (token("theirs", Role::Enroller).await, "WhoAmI".into()),
        (token("", Role::Admin).await, admin),
    ];
    for (secret, allowed) in holders {
        let (client, token) = (gateway.client(&secret.secret), secret.token.unwrap());
        let codes = call_every_rpc(&client).await;
        assert_eq!(Vec::from_iter(codes.keys().cloned()), sorted_names(&all.join(" ")), "a call is not tried");
        let admitted = codes.into_iter().filter(|(_, code)| *code != Code::PermissionDenied);
        let (admitted, codes): (Vec<_>, Vec<_>) = admitted.unzip();
        assert_eq!(admitted, sorted_names(&allowed), "{token:?}");
        assert!(
            codes.iter().all(|code| [Code::Ok, Code::NotFound, Code::FailedPrecondition].contains(code)),
            "{codes:?}"
        );

        call!(gateway.admin, revoke_token, named("", &token.id)).unwrap();
        assert!(call_every_rpc(&client).await.values().all(|code| *code == Code::Unauthenticated), "{token:?}");
    }
    for secret in ["", "weir_", "hunter2"] {
        assert!(call_every_rpc(&gateway.client(secret)).await.values().all(|code| *code == Code::Unauthenticated));
    }
}

#[tokio::test]
async fn an_enroller_cannot_take_a_name_that_is_in_use() {
    let (_directory, gateway) = start(&[]).await;
    let new = NewToken { role: Role::Enroller.into(), ..NewToken::default() };
    let enroller = gateway.client(&call!(gateway.admin, create_token, new).unwrap().secret);
    call!(enroller, enroll, enrollment("", "box")).unwrap();
    assert_fails(call!(enroller, enroll, enrollment("", "box")), Code::AlreadyExists, "box");
}

#[tokio::test]
async fn revoking_a_token_ends_its_stream_on_another_replica() {
    let (directory, first) = start(&[]).await;
    let (second, secret) = (TestGateway::start_in(&directory, &[]).await, first.enroll("", "box").await);
    let supervisor = second.client(&secret.secret);
    let mut updates = call!(supervisor, watch, Watching::default()).unwrap();
    assert_eq!(updates.message().await.unwrap(), Some(Update::default()));
    call!(first.admin, revoke_token, named("", &secret.token.unwrap().id)).unwrap();
    assert_eq!(updates.message().await.unwrap_err().code(), Code::Unauthenticated);
}

#[tokio::test]
async fn the_store_holds_no_secret_and_another_fleets_gateway_is_not_trusted() {
    let ((directory, ours), (_other, theirs)) = (start(&[]).await, start(&[]).await);
    let secret = ours.enroll("", "box").await.secret;
    let files = std::fs::read_dir(&directory).unwrap().map(|entry| std::fs::read(entry.unwrap().path()).unwrap());
    let stored = String::from_utf8_lossy(&files.collect::<Vec<_>>().concat()).into_owned();
    assert!(stored.contains(&crate::sha256_hex(secret.as_bytes())) && !stored.contains(&secret[5..]));

    let mut access = ours.access.clone();
    access.address = theirs.address.to_string();
    let client = Client::new(&access, &Limits::default()).unwrap();
    assert_fails(call!(client, who_am_i, Empty {}), Code::Unavailable, "certificate");
    access.address += &format!(", {}", ours.address);
    let client = Client::new(&access, &Limits::default()).unwrap();
    assert_eq!(call!(client, who_am_i, Empty {}).unwrap().role(), Role::Admin);
}
