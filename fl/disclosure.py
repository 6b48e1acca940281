"""What a coordinator can learn without differential privacy, in the wording that all errors and summaries share."""

NO_PRIVACY_PERMITS = (
    "`none` trusts the coordinator not to attack. Without a budget, a coordinator that chooses the models, the bounds "
    "and the cohorts can reconstruct this site's records, and learn how many there are."
)
NO_PRIVACY_SUMMARY = (
    "no differential privacy: the coordinator is trusted not to attack, since one that cheats can reconstruct a "
    "site's records; the results may reveal data too"
)
