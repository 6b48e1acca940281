"""The wording that `secagg sum` and `secagg contribute` share."""

NO_PRIVACY_SUM_SUMMARY = (
    "no differential privacy: the coordinator is trusted not to attack. One that cheats can learn a site's input by "
    "subtracting two sums of the same or similar inputs, and probe its magnitude by choosing bounds and observing "
    "refusals; the sum itself may reveal something of its inputs too"
)
