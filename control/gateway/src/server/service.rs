//! This module implements the generated `Gateway` trait by routing each RPC to its handler.
//!
//! A handler has the same name as its RPC. It takes the gateway's state, the authenticated
//! [`Principal`] and the request message.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::auth::Principal;
use super::state::GatewayState;
use super::watch::UpdateStream;
use super::{accounts, logs, policies, proposals, sandboxes, templates, watch};
use crate::proto::gateway_server::Gateway;
use crate::proto::*;

/// The gRPC service. It expects `listener` to have put a [`Principal`] in each request's
/// extensions.
pub(super) struct GatewayService(pub(super) Arc<GatewayState>);

/// Implements the trait from a list of `module::handler(Request) -> Response` lines.
macro_rules! route_rpcs {
    ($($module:ident::$rpc:ident($request:ty) -> $response:ty;)*) => {
        #[tonic::async_trait]
        impl Gateway for GatewayService {
            type WatchStream = UpdateStream;

            $(async fn $rpc(
                &self,
                request: Request<$request>,
            ) -> Result<Response<$response>, Status> {
                let (_, mut extensions, message) = request.into_parts();
                let Some(principal) = extensions.remove::<Principal>() else {
                    return Err(Status::unauthenticated("no token"));
                };
                match $module::$rpc(&self.0, &principal, message).await {
                    Ok(response) => Ok(Response::new(response)),
                    Err(error) => Err(self.0.errors.report(error)),
                }
            })*
        }
    };
}

route_rpcs! {
    accounts::who_am_i(Empty) -> Token;
    accounts::create_workspace(Named) -> Empty;
    accounts::delete_workspace(Named) -> Empty;
    accounts::list_workspaces(Listing) -> Workspaces;
    accounts::create_token(NewToken) -> Secret;
    accounts::list_tokens(Listing) -> Tokens;
    accounts::revoke_token(Named) -> Empty;
    templates::create_template(NewTemplate) -> Template;
    templates::get_template(Named) -> Template;
    templates::list_templates(Listing) -> Templates;
    templates::delete_template(Named) -> Empty;
    sandboxes::enroll(Enrollment) -> Secret;
    sandboxes::list_sandboxes(Listing) -> Sandboxes;
    sandboxes::delete_sandbox(Named) -> Empty;
    sandboxes::report_status(Report) -> Empty;
    sandboxes::list_outcomes(Named) -> Outcomes;
    policies::push_policy(Push) -> Pushed;
    policies::rollback_policy(Which) -> Pushed;
    policies::get_policy(Which) -> Current;
    policies::list_revisions(History) -> Revisions;
    proposals::offer_proposals(Offer) -> Verdicts;
    proposals::list_proposals(Listing) -> Proposals;
    proposals::get_proposal(Named) -> Proposal;
    proposals::decide_proposal(Decision) -> Pushed;
    watch::watch(Watching) -> UpdateStream;
    logs::push_logs(LogBatch) -> Empty;
    logs::read_logs(LogQuery) -> LogPage;
}
