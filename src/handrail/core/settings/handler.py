from handrail.core.settings.group import Group


class HandlerSettings(Group):
    """Handler"""
