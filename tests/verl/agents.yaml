- name: pane
  _target_: gateway.client.trainers.verl.AgentLoop
  agent: tests.verl.agent.agent
  reward: tests.verl.agent.reward
  limits: {max_turns: 4}
