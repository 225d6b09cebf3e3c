"""What `--json` prints."""

from typing import Any

from kernelhone.ledger import Ledger, Run
from kernelhone.records import Candidate

Document = dict[str, Any]


def document(ledger: Ledger) -> Document:
    run = ledger.run()
    if run.kind == "profile":
        return _profile(run)
    candidates = [_candidate(candidate) for candidate in ledger.candidates()]
    common: Document = {
        "run_id": run.id,
        "verdict": run.verdict,
        "reason": run.reason,
        "ran_out_of_time": run.ran_out_of_time,
        "isolation": run.isolation,
        "end_to_end": run.end_to_end and run.end_to_end.model_dump(mode="json"),
        "patch": str(ledger.patch) if ledger.patch.exists() else None,
        "device": run.profile and run.profile.device.model_dump(mode="json"),
    }
    if run.kind == "verify":
        return (candidates[0] if candidates else {"correct": None, "gate": None}) | common
    usage, conversations = ledger.usage(), ledger.conversations()
    model = {
        "name": run.settings.model,
        "replayed": bool(run.settings.replay),
        "usage": usage.model_dump() | {"cost": usage.cost(run.settings)},
        "conversations": [
            conversation.model_dump(include={"site", "line", "refusals", "closed"}) for conversation in conversations
        ],
    }
    common["model_new"] = str(ledger.model_new) if ledger.model_new.exists() else None
    common["torch_compile"] = run.compile_offer and run.compile_offer.model_dump(mode="json")
    common["packages"] = str(ledger.patched_packages) if ledger.patched_packages.exists() else None
    common["model"] = model if conversations else None
    common["offers"] = [candidate["offer"] for candidate in candidates if candidate["offer"]]
    return common | {"candidates": candidates} | run.model_dump(mode="json", include={"skills", "passes"})


def _profile(run: Run) -> Document:
    if run.profile is None:
        return {"run_id": run.id, "kernels": []}
    shown = run.profile.model_dump(mode="json", exclude={"interpreter", "drivers", "callers"})
    return {"run_id": run.id, **shown, "host_bound": run.profile.host_bound}


def _candidate(candidate: Candidate) -> Document:
    result = candidate.ruling.model_dump() if candidate.ruling else dict.fromkeys(("verdict", "gate", "reason"))
    return result | candidate.model_dump(mode="json", exclude={"ruling"})
