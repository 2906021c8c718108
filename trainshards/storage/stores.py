from trainshards.storage.objects import Store as Store
