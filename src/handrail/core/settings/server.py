from handrail.core.settings.group import Group


class ServerSettings(Group):
    """Server"""
