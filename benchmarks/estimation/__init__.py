"""How close estimates come to measurements that they were not fitted on."""
