from xbottleneck.evaluation.section import AccuracySection


class AuditSection(AccuracySection):
    pass
