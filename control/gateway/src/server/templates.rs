//! Workload templates.

use prost::Message;
use tonic::Status;
use weir_store::fleet;

use super::Shared;
use super::caller::Caller;
use super::refusal::{Result, invalid, next};
use crate::now;
use crate::proto::{Empty, Listing, Named, NewTemplate, Template, Templates, Workload};

pub(super) async fn create_template(shared: &Shared, caller: &Caller, new: NewTemplate) -> Result<Template> {
    let workspace = caller.workspace(shared, &new.workspace)?;
    shared.name("template", &new.name)?;
    let workload = new.workload.ok_or_else(|| invalid("a template needs a workload"))?;
    weir_backend::Workload::from(workload.clone()).check(&shared.limits).map_err(invalid)?;
    let (name, image) = (new.name, workload.image.clone());
    let stored = fleet::Template { name, created: now(), image, workload: workload.encode_to_vec() };
    shared.fleet.create_template(&workspace, &stored).await?;
    Ok(Template { name: stored.name, created: stored.created, workload: Some(workload) })
}

pub(super) async fn get_template(shared: &Shared, caller: &Caller, named: Named) -> Result<Template> {
    let workspace = caller.workspace(shared, &named.workspace)?;
    shared.name("template", &named.name)?;
    let stored = shared.fleet.template(&workspace, &named.name).await?;
    let workload = Workload::decode(&stored.workload[..]).map_err(|_| Status::data_loss("the template is damaged"))?;
    Ok(Template { name: stored.name, created: stored.created, workload: Some(workload) })
}

pub(super) async fn list_templates(shared: &Shared, caller: &Caller, listing: Listing) -> Result<Templates> {
    let workspace = caller.workspace(shared, &listing.workspace)?;
    let size = shared.page(&listing.after, listing.size)?;
    let found = shared.fleet.templates(&workspace, &listing.after, size).await?;
    let summary = |fleet::Template { name, created, image, .. }| Template {
        name,
        created,
        workload: Some(Workload { image, ..Workload::default() }),
    };
    Ok(Templates {
        next: next(&found, size, |last| last.name.clone()),
        templates: found.into_iter().map(summary).collect(),
    })
}

pub(super) async fn delete_template(shared: &Shared, caller: &Caller, named: Named) -> Result<Empty> {
    let workspace = caller.workspace(shared, &named.workspace)?;
    shared.name("template", &named.name)?;
    shared.fleet.delete_template(&workspace, &named.name).await?;
    Ok(Empty {})
}
