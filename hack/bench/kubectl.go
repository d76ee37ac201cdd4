package main

import (
	"context"
	"slices"

	"drover.dev/drover/hack/lab/cluster"
)

// kubectl runs it in one namespace.
type kubectl struct {
	lab       *cluster.Lab
	namespace string
}

func (k kubectl) output(ctx context.Context, args ...string) (string, error) {
	end := slices.Index(args, "--")
	if end < 0 {
		end = len(args)
	}
	return cluster.Output(k.lab.Kubectl(ctx, slices.Insert(slices.Clone(args), end, "--namespace", k.namespace)...))
}

func (k kubectl) run(ctx context.Context, args ...string) error {
	_, err := k.output(ctx, args...)
	return err
}
