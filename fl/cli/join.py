"""`secagg join`: train as a site."""

import argparse

from secagg.errors import InputError
from secagg.fl.cli.events import EventPrinter
from secagg.fl.cli.exclusions import describe_exclusions
from secagg.fl.cli.output import format_table, print_result
from secagg.fl.cli.settings import TASK_FLAGS, add_site_settings
from secagg.fl.cli.signals import run_with_audit_log
from secagg.fl.disclosure import NO_PRIVACY_SUMMARY
from secagg.fl.storage.output import MODEL_FILE_NAME


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_site_settings(parser, TASK_FLAGS)


def run_command(options: argparse.Namespace) -> None:
    from secagg.fl.cli.site_resources import SiteResources
    from secagg.fl.config.site import load_site_settings

    settings = load_site_settings(options.settings, options.overrides)
    event_printer = EventPrinter(options.json, is_site=True)
    if not settings.task.function:
        raise InputError("site.task.function is missing: name the module:function that gives the model and the data")
    with SiteResources.open(settings) as resources:
        from secagg.fl.cli.latest_model import LatestModel, ModelRetainingSite
        from secagg.fl.client.callbacks import AuditCallback
        from secagg.fl.task import load_task

        task = load_task(settings.task.function, settings.task.arguments)
        audit = AuditCallback(resources.log)
        site = ModelRetainingSite(
            resources.identity, resources.roster, resources.store, task, settings.policy, callbacks=[audit]
        )
        site.latest_model = LatestModel(settings.output)
        try:
            run_with_audit_log(
                site.join(options.url, on_event=event_printer, **resources.connection_options), resources.log
            )
        except Exception:
            site.latest_model.save_model()
            raise
    spent = resources.spent
    model_path = settings.output / MODEL_FILE_NAME
    fields = {
        "uploads": event_printer.upload_count,
        "epsilon": spent and spent.epsilon,
        "model_digest": audit.model_digest,
    }
    privacy = str(spent or f"this site has no budget, so it enforces {NO_PRIVACY_SUMMARY}")
    exclusion_fields, exclusion_rows = describe_exclusions(resources.store) if spent else ({}, {})
    fields |= {"delta": spent and spent.delta, "privacy": privacy, **exclusion_fields}
    rows = {
        "uploads": f"{event_printer.upload_count} since this process started",
        "privacy": privacy,
        **exclusion_rows,
        "model": f"{model_path}, sha256 {audit.model_digest}",
        "audit": f"head {resources.log.head}",
    }
    print_result(
        options.json, fields | {"model": str(model_path), "audit_head": resources.log.head}, format_table(rows)
    )
