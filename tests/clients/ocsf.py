"""Validates audit events against OCSF's published schema."""

import functools

import jsonschema
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema


@functools.cache
def _class(version, class_uid, profiles):
    """Returns OCSF's definition of an event class, and a validator for it."""
    published = get_ocsf_schema(version=version)
    schemas = OcsfJsonSchemaEmbedded(published)
    name = schemas.lookup_class_name_from_uid(class_uid=class_uid)
    assert set(profiles) <= set(published["classes"][name]["profiles"])
    schema = schemas.get_class_schema(class_name=name, profiles=list(profiles))
    return published["classes"][name], jsonschema.Draft202012Validator(schema)


def validate(events):
    """Asserts that each event fits its class, that each name matches its id, and that `metadata.uid` is unique."""
    for event in events:
        metadata = event["metadata"]
        definition, validator = _class(metadata["version"], event["class_uid"], tuple(metadata["profiles"]))
        validator.validate(event)
        assert event["type_uid"] == event["class_uid"] * 100 + event["activity_id"], event
        for key, attribute in definition["attributes"].items():
            if "enum" in attribute and attribute.get("sibling") in event:
                # The id 99 stands for a name that the producer chooses.
                caption = attribute["enum"][str(event[key])]["caption"]
                assert event[key] == 99 or event[attribute["sibling"]] == caption, (key, event)
    assert len({event["metadata"]["uid"] for event in events}) == len(events)
