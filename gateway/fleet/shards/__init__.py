"""One fleet for many shards. The front owns the workers' state, and each shard follows it.

    shard                                   front
      | ---- its load -------------------->  |   every health interval, and whenever it is told to
      | <--- the view of the fleet --------  |
      | <--- "catch up", "pause", "drain" -  |   at each change; these carry no state

State only ever comes as the answer to the shard's own call, and a shard makes one such call at a time. So an old
view cannot overtake a newer one, and a shard that has missed any number of changes needs only the latest view.
"""
