"""What `doctor` is told, and what the shipped policies allow."""

import json
from pathlib import Path

import pytest
from botocore.exceptions import ClientError

import sanning_anchor
from sanning_anchor import StoreError, open_log_store
from tests.backends.bucket_cases import assert_verified, record, refusal, states
from tests.support.s3 import KMS_KEY
from tests.support.trail import KEY, anchorer_on

POLICIES = Path(__file__).parents[2] / "contrib/policies/s3"


def policy(name, bucket, without=("AwsOnly",)):
    text = (POLICIES / f"{name}.json").read_text()
    document = json.loads(text.replace("BUCKET", bucket).replace("PREFIX", "trail"))
    kept = [each for each in document["Statement"] if not each["Sid"].startswith(without)]
    return {**document, "Statement": kept}


@pytest.fixture
def bucket(minio_server):
    return minio_server.new_bucket(locked=True)


@pytest.fixture
def become(minio_server, monkeypatch):
    """Puts credentials limited to a policy in the environment, and returns a client with them."""

    def assume(document):
        granted = minio_server.client("sts").assume_role(
            RoleArn="arn:aws:iam::0:role/any", RoleSessionName="test", Policy=json.dumps(document)
        )["Credentials"]
        values = [granted[name] for name in ("AccessKeyId", "SecretAccessKey", "SessionToken")]
        variables = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
        for variable, value in zip(variables, values, strict=True):
            monkeypatch.setenv(variable, value)
        return minio_server.client("s3", *values)

    return assume


def assert_denied(call, **arguments):
    with pytest.raises(ClientError, match="AccessDenied"):
        call(**arguments)


def test_the_writer_records_and_drains_but_cannot_delete(minio_server, bucket, become, tmp_path):
    url = minio_server.url(bucket, retention_days=1)
    writer = become(policy("writer", bucket))
    record(tmp_path / "spool")
    assert sanning_anchor.copy(tmp_path / "spool", url).copied
    record(url)
    assert_verified(url, 6)

    place = {"Bucket": bucket, "Key": "trail/sanning-anchor.json"}
    version = writer.head_object(**place)["VersionId"]
    assert_denied(writer.delete_object, **place)
    assert_denied(writer.delete_object, **place, VersionId=version, BypassGovernanceRetention=True)
    assert "permission denied" in refusal(minio_server.url(bucket, "elsewhere"))


def test_the_reader_verifies_but_cannot_write(minio_server, bucket, become):
    url = minio_server.url(bucket)
    record(url)
    as_administrator = states(url)
    reader = become(policy("reader", bucket))
    assert_verified(url, 3)
    assert states(url) == as_administrator
    assert "permission denied; it takes s3:PutObject" in refusal(url)
    assert_denied(reader.delete_object, Bucket=bucket, Key="trail/sanning-anchor.json")


def test_a_reader_that_may_not_list_versions_gets_no_verdict(minio_server, bucket, become):
    url = minio_server.url(bucket)
    record(url)
    # MinIO lets s3:ListBucket stand in for s3:ListBucketVersions, so both have to go.
    become(policy("writer", bucket, without=("AwsOnly", "ListVersions", "TellAbsent")))
    with pytest.raises(StoreError, match="permission denied; it takes s3:ListBucketVersions"):
        sanning_anchor.verify(url, keys=[KEY])
    assert states(url)["versions can be listed"] == "off"
    with anchorer_on(url) as anchorer:
        assert anchorer.anchor(b"writing needs no listing").status == "delivered"


def test_what_may_not_be_asked_is_unknown(minio_server, bucket, become):
    as_administrator = states(minio_server.url(bucket))
    become(policy("writer", bucket))
    assert states(minio_server.url(bucket)) == as_administrator
    become(policy("writer", bucket, without=("AwsOnly", "Doctor")))
    found = {each.name: each for each in open_log_store(minio_server.url(bucket)).protections()}
    assert [name for name, each in found.items() if each.state != "unknown"] == [
        "versions can be listed",
        "retention by this URL",
    ]
    assert "s3:GetBucketVersioning" in found["versioning"].detail


def test_a_bare_bucket(s3_server):
    found = states(s3_server.url(s3_server.new_bucket()))
    assert [name for name, state in found.items() if state == "on"] == [
        "versions can be listed",
        "links never expire",
    ]
    assert found["versioning"] == found["object lock"] == found["deletes denied"] == "off"


def test_a_locked_and_encrypted_bucket(s3_server):
    bucket, admin = s3_server.new_bucket(locked=True), s3_server.admin
    rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Years": 7}}
    admin.put_object_lock_configuration(
        Bucket=bucket, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    default = {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": KMS_KEY}
    admin.put_bucket_encryption(
        Bucket=bucket,
        ServerSideEncryptionConfiguration={
            "Rules": [{"ApplyServerSideEncryptionByDefault": default}]
        },
    )
    admin.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy("bucket", bucket)))
    found = open_log_store(s3_server.url(bucket, retention_days=9)).protections()
    assert set(found) >= {
        ("versioning", "on", ""),
        ("object lock", "on", ""),
        ("default retention", "on", "7 years, compliance"),
        ("retention by this URL", "on", "9 days, governance"),
        ("default encryption", "on", f"aws:kms {KMS_KEY}"),
        ("deletes denied", "on", "by the bucket policy"),
    }
    assert states(s3_server.url(bucket, "elsewhere"))["deletes denied"] == "off"


def test_what_only_aws_has(moto_server):
    bucket, admin = moto_server.new_bucket(), moto_server.admin
    url, document = moto_server.url(bucket), policy("bucket", bucket, without=())
    assert states(url)["public access blocked"] == "off"
    blocks = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")
    admin.put_public_access_block(
        Bucket=bucket, PublicAccessBlockConfiguration=dict.fromkeys(blocks, True)
    )
    document["Statement"][0]["Condition"] = {"StringNotEquals": {"aws:username": "admin"}}
    admin.put_bucket_policy(Bucket=bucket, Policy=json.dumps(document))
    found = states(url)
    assert found["public access blocked"] == found["overwrites denied"] == "on"
    assert found["deletes denied"] == "unknown"


@pytest.mark.parametrize(
    ("rule", "state"),
    [
        ({"Filter": {"Prefix": "trail/batches/"}}, "on"),
        ({"Filter": {"Prefix": "other/"}}, "on"),
        ({"Filter": {"Tag": {"Key": "a", "Value": "b"}}}, "on"),
        ({"Filter": {"Prefix": ""}, "Status": "Disabled"}, "on"),
        ({"Filter": {"Prefix": ""}, "Expiration": {"ExpiredObjectDeleteMarker": True}}, "on"),
        ({"Filter": {"Prefix": ""}}, "off"),
        ({"Prefix": "trail/"}, "off"),
        ({"Filter": {"Prefix": "trail/chains/one-agent"}}, "off"),
    ],
)
def test_lifecycle_rules_that_would_expire_links(s3_server, rule, state):
    bucket = s3_server.new_bucket()
    rules = [{"ID": "rule", "Status": "Enabled", "Expiration": {"Days": 30}, **rule}]
    s3_server.admin.put_bucket_lifecycle_configuration(
        Bucket=bucket, LifecycleConfiguration={"Rules": rules}
    )
    assert states(s3_server.url(bucket))["links never expire"] == state
