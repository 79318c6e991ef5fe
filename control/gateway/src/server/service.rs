//! Each call of the contract, and the function that answers it.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status};

use super::auth::Principal;
use super::{GatewayState, accounts, logs, policies, proposals, sandboxes, templates, watch};
use crate::proto::gateway_server::Gateway;
use crate::proto::*;

pub(super) struct GatewayService(pub(super) Arc<GatewayState>);

pub(super) type UpdateStream = BoxStream<'static, Result<Update, Status>>;

macro_rules! calls {
    ($($module:ident::$call:ident($request:ty) -> $reply:ty;)*) => {
        #[tonic::async_trait]
        impl Gateway for GatewayService {
            type WatchStream = UpdateStream;

            $(async fn $call(&self, request: Request<$request>) -> Result<Response<$reply>, Status> {
                let (_, mut extensions, message) = request.into_parts();
                let caller = extensions.remove::<Principal>().ok_or_else(|| Status::unauthenticated("no token"))?;
                let answer = $module::$call(&self.0, &caller, message).await;
                answer.map(Response::new).map_err(|refusal| self.0.error_status(refusal))
            })*
        }
    };
}

calls! {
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
