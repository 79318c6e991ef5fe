//! GraphQL requests, reduced to what a rule can ask about.

mod document;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use sha2::{Digest, Sha256};
use weir_limits::Limits;
use weir_limits::rpc::GRAPHQL_TOKENS;

use crate::content::check_plain;
use crate::http::Request;
use crate::json::{self, Json};
use crate::{ContentError, Target};

/// The parameters that say what is to run. The last three are names for the id of a stored document.
const PARAMETERS: [&str; 6] = ["query", "operationName", "extensions", "id", "documentId", "queryId"];

/// What the syntax tree takes for a token, with the nodes above it or the error about it. The worst that was measured
/// is about 400, for braces that open and never close.
const TOKEN_BYTES: usize = 512;

/// What a client asks a GraphQL server to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Query {
    /// The chosen operation of a document that was sent.
    Written(Operation),
    /// The hash or id of a document that the server has stored.
    Persisted(Box<str>),
}

/// One operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    /// Its type.
    pub kind: OperationType,
    /// Its name, if it has one.
    pub name: Option<Box<str>>,
    /// The real names of its root fields, through aliases and fragments.
    pub fields: Box<[Box<str>]>,
}

/// The type of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are GraphQL's own words")]
pub enum OperationType {
    Query,
    Mutation,
    Subscription,
}

/// The most memory that reading a request of `length` bytes takes.
pub fn scratch(length: usize, limits: &Limits) -> usize {
    json::scratch(length).saturating_add(length.min(limits.size(GRAPHQL_TOKENS)) * TOKEN_BYTES)
}

/// Reads one request object, such as the `payload` of a `subscribe` message.
pub fn query(object: Json<'_>, limits: &Limits) -> Result<Query, ContentError> {
    Reader { limits, tokens: 0 }.object(object)
}

/// Reads a GET, or a POST of one request object or of a batch. There is at least one query.
pub fn request(head: &Request, body: &[u8], limits: &Limits) -> Result<Vec<Query>, ContentError> {
    let mut reader = Reader { limits, tokens: 0 };
    let [document, name, extensions, ids @ ..] = parameters(&head.target)?;
    match head.method.as_str() {
        "GET" if body.is_empty() => {
            let extensions = extensions.as_ref().map(|text| Json::parse(text.as_bytes(), limits)).transpose()?;
            Ok(vec![reader.choose(document, name, extensions, ids)?])
        }
        "POST" => {
            check_plain(&head.fields, body)?;
            let queries = Json::parse(body, limits)?.batch(limits, |object| reader.object(object))?;
            // Some servers let the URL overrule the body. Some clients repeat the name there, for their logs.
            let agrees = |query: &Query| match query {
                Query::Written(operation) => name.is_none() || operation.name.as_deref() == name.as_deref(),
                Query::Persisted(_) => true,
            };
            let alone = [document, extensions].iter().chain(&ids).all(Option::is_none);
            if alone && queries.iter().all(agrees) { Ok(queries) } else { Err(ContentError::TwoOperations) }
        }
        _ => Err(ContentError::Method("a GraphQL POST, or a GET without a body")),
    }
}

type Text<'a> = Option<Cow<'a, str>>;

fn parameters(target: &Target) -> Result<[Text<'_>; 6], ContentError> {
    // Some servers split a query at `;` too.
    if target.query().is_some_and(|query| query.contains(';')) {
        return Err(ContentError::Expected("a query string with `;` percent-encoded"));
    }
    let mut found = [const { None }; 6];
    for pair in target.query_pairs() {
        let (key, value) = pair.map_err(|_| ContentError::Expected("a query string that decodes to UTF-8"))?;
        // PHP and Rack read `extensions[persistedQuery]` as a part of `extensions`.
        let stem = key.split('[').next().unwrap_or_default().trim();
        if let Some(place) = PARAMETERS.iter().position(|name| json::resembles(stem, name))
            && (key != PARAMETERS[place] || found[place].replace(value).is_some())
        {
            return Err(ContentError::AmbiguousKey);
        }
    }
    Ok(found.map(|value| value.filter(|value| !value.is_empty())))
}

/// Counts tokens over all the documents of a request.
struct Reader<'a> {
    limits: &'a Limits,
    tokens: usize,
}

impl Reader<'_> {
    fn object(&mut self, object: Json<'_>) -> Result<Query, ContentError> {
        let [document, name, extensions, id, document_id, query_id] = object.members(PARAMETERS)?;
        self.choose(text(document)?, text(name)?, extensions, [text(id)?, text(document_id)?, text(query_id)?])
    }

    fn choose(
        &mut self,
        document: Text<'_>,
        name: Text<'_>,
        extensions: Option<Json<'_>>,
        ids: [Text<'_>; 3],
    ) -> Result<Query, ContentError> {
        let hash = text(member(member(extensions, "persistedQuery")?, "sha256Hash")?)?;
        let mut keys = ids.iter().chain([&hash]).flatten();
        let Some(document) = document else {
            let key = keys.next().ok_or(ContentError::Expected("a GraphQL `query`, or the id of a persisted one"))?;
            let agree = keys.all(|other| other == key);
            return if agree { Ok(Query::Persisted((**key).into())) } else { Err(ContentError::TwoOperations) };
        };
        // A server that knows the key may run what it has stored, and not the document beside it.
        let mut digest = None;
        if !keys.all(|key| key.eq_ignore_ascii_case(digest.get_or_insert_with(|| sha256(&document)))) {
            return Err(ContentError::TwoOperations);
        }
        document::operation(&document, name.as_deref(), &mut self.tokens, self.limits).map(Query::Written)
    }
}

fn sha256(document: &str) -> String {
    weir_text::hex(Sha256::digest(document))
}

fn member<'a>(object: Option<Json<'a>>, name: &str) -> Result<Option<Json<'a>>, ContentError> {
    let Some(object) = object.filter(|object| !object.is_null()) else { return Ok(None) };
    object.members([name]).map(|[found]| found)
}

/// Clients write `null` or an empty string for what they leave out.
fn text(value: Option<Json<'_>>) -> Result<Text<'_>, ContentError> {
    let Some(value) = value.filter(|value| !value.is_null()) else { return Ok(None) };
    let text = value.string().ok_or(ContentError::Expected("strings for a GraphQL document, its name and its id"))?;
    Ok(Some(text).filter(|text| !text.is_empty()))
}
