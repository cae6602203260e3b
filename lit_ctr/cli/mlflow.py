"""The `mlflow` command. It imports torch only for a model that is not an export."""

from collections.abc import Sequence

from lit_ctr import hub
from lit_ctr.cli.arguments import create_parser
from lit_ctr.cli.model_loading import add_model_class_option, add_pretrained_options, import_model_classes
from lit_ctr.errors import SettingsError
from lit_ctr.utils.logging import log_info


def run_mlflow(args: Sequence[str]) -> None:
    """Run `lit-ctr mlflow`, which prints the URI of the logged or registered model."""
    parser = create_parser("mlflow")
    add_pretrained_options(parser)
    add_model_class_option(parser)
    parser.add_argument(
        "--tracking_uri", type=str, help="The MLflow store or server. Defaults to MLFLOW_TRACKING_URI."
    )
    parser.add_argument("--experiment", type=str, help="The experiment's name. It is created if missing.")
    parser.add_argument("--run_id", type=str, help="An existing run to attach the model to.")
    parser.add_argument("--name", type=str, default="model", help="The name of the logged model.")
    parser.add_argument("--registered_model_name", type=str, help="Register it as a version of this model.")
    config = parser.parse_args(args)

    import mlflow

    from lit_ctr.mlflow import log_model

    import_model_classes(config.model)
    directory = hub.resolve_directory(config.pretrained, revision=config.revision, subfolder=config.subfolder)
    try:
        if config.tracking_uri:
            mlflow.set_tracking_uri(config.tracking_uri)
        if config.experiment:
            mlflow.set_experiment(config.experiment)
        info = log_model(
            directory, config.name, registered_model_name=config.registered_model_name, run_id=config.run_id
        )
    except mlflow.MlflowException as error:
        raise SettingsError(f"MLflow cannot log {config.pretrained}: {error.message}") from error
    log_info(f"Logged {config.pretrained} to MLflow.")
    version = info.registered_model_version
    print(info.model_uri if version is None else f"models:/{config.registered_model_name}/{version}")
