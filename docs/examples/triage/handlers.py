"""A handler gets the task's context, and returns text or a JSON value."""

import re

WORDS = {
    "billing": r"charged|refund|invoice|payment|discount|gift card|price|subscription",
    "delivery": r"parcel|tracking|deliver\w*|address|ship\w*|stock",
    "account": r"password|account|sign in|unsubscrib\w+|locked",
    "returns": r"broken|cracked|leak\w*|warranty|replacement|wrong size|screws",
    "web shop": r"app|checkout|export|crash\w*|screen reader",
}


def triage(ctx):
    """The team whose words the ticket uses most. `ctx.inputs` are the files sent with the task."""
    ticket = "\n".join(path.read_text(encoding="utf-8-sig") for path in ctx.inputs) or ctx.prompt
    counts = {team: len(re.findall(rf"\b(?:{words})\b", ticket, re.IGNORECASE)) for team, words in WORDS.items()}
    return max(counts, key=counts.get) if any(counts.values()) else "general"
