package main

import (
	"context"
	"errors"
	"fmt"
	"net"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/talker/talk"
	"drover.dev/drover/hack/workload"
)

// addressRounds is more than floodRounds, since the two servers are not one process.
const addressRounds = 21

// measureKeptAddress compares new connections to a moved pod's kept address, and to a pod beside it that never moved.
func measureKeptAddress(ctx context.Context, lab *cluster.Lab) (v verdict, err error) {
	route, args := workload.RouteIn(lab), []string{"-echo=" + workload.Port}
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
	plain := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: server.Namespace, Name: "plain"},
		Spec:       corev1.PodSpec{NodeName: route.Target.Name, Containers: []corev1.Container{{Name: "plain", Image: talkerImage, Args: args}}},
	}
	mover := &droverSubject{lab: lab, pod: server}
	if err := errors.Join(server.API.Create(ctx, plain), mover.move(ctx, &sample{})); err != nil {
		return v, err
	}
	plainIP, err := cluster.Output(lab.Kubectl(ctx, "wait", "--namespace", server.Namespace, "--for=condition=Ready", "pod/plain", "--output=jsonpath={.status.podIP}"))
	if err != nil {
		return v, err
	}
	for name, ip := range map[string]string{"kept": mover.migration.Status.SourceIPs[0], "fresh": plainIP} {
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
