"""A model's description and a layout, to a twin and its price; and the search over layouts. Never imports torch.

`passes` writes what one rank does for each piece of the model. `stages` puts those in a schedule's order, with what
`replicas` add. `probe` and `timing` simulate that, `memory` sizes it, and `recipes` spell a layout for a trainer.

- The passes of the embedding, each kind of layer and the head are written op by op, as that trainer runs them.
- They are repeated into a twin of every stage, in the schedule's order, with the pipeline's and the replicas'
  transfers and the optimizer. Its tensors go through the allocator.
- The simulator of `estimate --cluster` times one micro-batch op by op, and then the step with each pass as one
  kernel. So the clock under the power limit, collectives that slow kernels, the slowest GPU and the host's launches
  all count. With over three micro-batches for each stage, it runs two shorter steps and extends the line through
  them. The timeline shows the longer of the two.
- A search takes layouts in the order of a lower bound, and stops when none that is left can be among the best.
"""
