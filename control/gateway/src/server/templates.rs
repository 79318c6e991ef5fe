//! Workload templates.

use prost::Message;
use tonic::Status;
use weir_store::fleet;

use super::GatewayState;
use super::auth::Principal;
use super::error::{Result, invalid, next_cursor};
use crate::now_millis;
use crate::proto::{Empty, Listing, Named, NewTemplate, Template, Templates, Workload};

pub(super) async fn create_template(
    gateway: &GatewayState,
    caller: &Principal,
    request: NewTemplate,
) -> Result<Template> {
    let workspace = caller.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_name("template", &request.name)?;
    let workload = request.workload.ok_or_else(|| invalid("a template needs a workload"))?;
    weir_backend::Workload::from(workload.clone()).check(&gateway.limits).map_err(invalid)?;
    let (name, image) = (request.name, workload.image.clone());
    let stored = fleet::StoredTemplate { name, created: now_millis(), image, workload: workload.encode_to_vec() };
    gateway.fleet.create_template(&workspace, &stored).await?;
    Ok(Template { name: stored.name, created: stored.created, workload: Some(workload) })
}

pub(super) async fn get_template(gateway: &GatewayState, caller: &Principal, request: Named) -> Result<Template> {
    let workspace = caller.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_name("template", &request.name)?;
    let stored = gateway.fleet.template(&workspace, &request.name).await?;
    let workload = Workload::decode(&stored.workload[..]).map_err(|_| Status::data_loss("the template is damaged"))?;
    Ok(Template { name: stored.name, created: stored.created, workload: Some(workload) })
}

pub(super) async fn list_templates(gateway: &GatewayState, caller: &Principal, listing: Listing) -> Result<Templates> {
    let workspace = caller.authorize_workspace(gateway, &listing.workspace)?;
    let size = gateway.page_size(&listing.after, listing.size)?;
    let found = gateway.fleet.templates(&workspace, &listing.after, size).await?;
    let summary = |fleet::StoredTemplate { name, created, image, .. }| Template {
        name,
        created,
        workload: Some(Workload { image, ..Workload::default() }),
    };
    Ok(Templates {
        next: next_cursor(&found, size, |last| last.name.clone()),
        templates: found.into_iter().map(summary).collect(),
    })
}

pub(super) async fn delete_template(gateway: &GatewayState, caller: &Principal, request: Named) -> Result<Empty> {
    let workspace = caller.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_name("template", &request.name)?;
    gateway.fleet.delete_template(&workspace, &request.name).await?;
    Ok(Empty {})
}
