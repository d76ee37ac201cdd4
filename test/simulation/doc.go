// Package simulation runs whole migrations under faults, with no cluster. The source, the target, the dispatcher and
// the controller's reconciler are the product's own, on goroutines and a fake clock. All around them is a model: the API
// server, the kubelets, the shims, the disks and the network.
//
// Each call from the product into the model waits until the schedule lets it through, so that a fault can strike
// between any two.
package simulation
