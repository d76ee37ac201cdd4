package main

import (
	"context"
	"errors"
	"fmt"
	"net"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/talker/talk"
	"drover.dev/drover/hack/workload"
)

// addressRounds is more than floodRounds, since the two servers are not one process.
const addressRounds = 41

// measureKeptAddress compares new connections to two pods that have made the same move, of which one keeps its address.
func measureKeptAddress(ctx context.Context, lab *cluster.Lab) (v verdict, err error) {
	args := []string{"-echo=" + workload.Port}
	server, err := workload.StartPodWith(ctx, lab, talkerImage, func(spec *corev1.PodSpec) {
		spec.Containers[0].Args = args
		spec.Containers[0].Env = []corev1.EnvVar{{Name: "POD_IP", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "status.podIP"}}}}
	})
	if err != nil {
		return v, err
	}
	defer func() { err = errors.Join(err, server.Remove(ctx)) }()
	peer, _, err := startPeer(ctx, lab, server)
	if err != nil {
		return v, err
	}
	plain, err := workload.StartPod(ctx, lab, talkerImage, args...)
	if err != nil {
		return v, err
	}
	defer func() { err = errors.Join(err, plain.Remove(ctx)) }()
	keeping, other := &droverSubject{lab: lab, pod: server}, &droverSubject{lab: lab, pod: plain}
	if err := errors.Join(keeping.move(ctx, &sample{}), other.move(ctx, &sample{})); err != nil {
		return v, err
	}
	for name, ip := range map[string]string{"kept": keeping.migration.Status.SourceIPs[0], "fresh": other.migration.Status.TargetIPs[0]} {
		if _, err := peer.Open(ctx, name, talk.Spec{Network: "tcp", Address: net.JoinHostPort(ip, workload.Port)}); err != nil {
			return v, err
		}
	}
	var rates throughput
	if err := rates.measure(ctx, peer, addressRounds); err != nil {
		return v, err
	}
	return rates.verdict(fmt.Sprintf("A kept address has at least %.0f%% of a plain one's throughput", 100*targetRateShare)), nil
}
