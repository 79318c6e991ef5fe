//! This module handles the RPCs for workload templates: named settings from which sandboxes are
//! created.

use prost::Message;
use tonic::Status;
use weir_store::fleet::StoredTemplate;

use super::auth::Principal;
use super::error::{Result, invalid};
use super::state::GatewayState;
use super::validate::next_cursor;
use crate::clock::now_millis;
use crate::proto::{Empty, Listing, Named, NewTemplate, Template, Templates, Workload};

/// Stores a template if its workload is within the `workload` limits.
pub(super) async fn create_template(
    gateway: &GatewayState,
    principal: &Principal,
    request: NewTemplate,
) -> Result<Template> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_name("template", &request.name)?;
    let workload = request
        .workload
        .ok_or_else(|| invalid("a template needs a workload"))?;
    weir_backend::Workload::from(workload.clone())
        .check(&gateway.limits)
        .map_err(invalid)?;

    let stored = StoredTemplate {
        name: request.name,
        created: now_millis(),
        image: workload.image.clone(),
        workload: workload.encode_to_vec(),
    };
    gateway.fleet.create_template(&workspace, &stored).await?;
    Ok(Template {
        name: stored.name,
        created: stored.created,
        workload: Some(workload),
    })
}

pub(super) async fn get_template(
    gateway: &GatewayState,
    principal: &Principal,
    request: Named,
) -> Result<Template> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_name("template", &request.name)?;
    let stored = gateway.fleet.template(&workspace, &request.name).await?;
    let workload = Workload::decode(&stored.workload[..])
        .map_err(|_| Status::data_loss("the template is damaged"))?;
    Ok(Template {
        name: stored.name,
        created: stored.created,
        workload: Some(workload),
    })
}

/// Returns a page of templates. Each workload has only its image filled in, which keeps the page
/// small.
pub(super) async fn list_templates(
    gateway: &GatewayState,
    principal: &Principal,
    request: Listing,
) -> Result<Templates> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    let page_size = gateway.page_size(&request.after, request.size)?;

    let templates = gateway
        .fleet
        .templates(&workspace, &request.after, page_size)
        .await?;
    let to_summary = |stored: StoredTemplate| Template {
        name: stored.name,
        created: stored.created,
        workload: Some(Workload {
            image: stored.image,
            ..Workload::default()
        }),
    };
    Ok(Templates {
        next: next_cursor(&templates, page_size, |template| template.name.clone()),
        templates: templates.into_iter().map(to_summary).collect(),
    })
}

pub(super) async fn delete_template(
    gateway: &GatewayState,
    principal: &Principal,
    request: Named,
) -> Result<Empty> {
    let workspace = principal.authorize_workspace(gateway, &request.workspace)?;
    gateway.validate_name("template", &request.name)?;
    gateway
        .fleet
        .delete_template(&workspace, &request.name)
        .await?;
    Ok(Empty {})
}
