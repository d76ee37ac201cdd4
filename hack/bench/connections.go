package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"path/filepath"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/image"
	"drover.dev/drover/hack/talker/talk"
	"drover.dev/drover/hack/workload"
)

const (
	talkerImage = "lab.local/talker:1"

	stallTolerance = 30 * time.Millisecond

	// requestsPerSecond is shared among the connections, but each sends at least one a second.
	requestsPerSecond = 500
)

// carried is one move of an echo server with a number of connections.
type carried struct {
	lost                     int
	stall, frozen, predicted time.Duration
	// rates are measured only beside a single connection.
	rates throughput
}

func loadTalker(ctx context.Context, lab *cluster.Lab) error {
	program := filepath.Join(lab.Checkout, "bin/talker")
	return lab.LoadImage(ctx, image.Spec{Name: talkerImage, Entrypoint: []string{"/talker"}, Programs: map[string]string{"/talker": program}, Busybox: lab.Busybox()})
}

func measureConnections(ctx context.Context, lab *cluster.Lab, counts []int, runs int) (map[int][]carried, error) {
	if err := loadTalker(ctx, lab); err != nil {
		return nil, err
	}
	measured := map[int][]carried{}
	for _, count := range counts {
		for run := range runs {
			c, err := carry(ctx, lab, count)
			if err != nil {
				return nil, fmt.Errorf("with %d connections: %w", count, err)
			}
			log.Printf("%d connections, run %d of %d: %d lost, stalled %d ms, frozen %d ms, predicted %d ms",
				count, run+1, runs, c.lost, c.stall.Milliseconds(), c.frozen.Milliseconds(), c.predicted.Milliseconds())
			measured[count] = append(measured[count], c)
		}
	}
	return measured, nil
}

// carry moves an echo server that a pod on a third node talks to through a Service.
func carry(ctx context.Context, lab *cluster.Lab, count int) (c carried, err error) {
	release, err := warmMemory(0)
	if err != nil {
		return c, err
	}
	defer release()
	server, err := workload.StartPod(ctx, lab, talkerImage, "-echo="+workload.Port)
	if err != nil {
		return c, err
	}
	defer func() { err = errors.Join(err, server.Remove(ctx)) }()
	peer, address, err := startPeer(ctx, lab, server)
	if err != nil {
		return c, err
	}
	idle := talk.Spec{Network: "tcp", Address: address}
	busy := talk.Spec{Network: "tcp", Address: address, Count: count, Chunk: 64, Interval: min(time.Second*time.Duration(count)/requestsPerSecond, time.Second)}
	if _, err := peer.Open(ctx, "busy", busy); err != nil {
		return c, err
	}
	if _, err := awaitEchoes(ctx, peer); err != nil {
		return c, err
	}
	if count == 1 {
		if _, err := peer.Open(ctx, "kept", idle); err != nil {
			return c, err
		}
	}

	var s sample
	mover := &droverSubject{lab: lab, pod: server}
	if err := mover.move(ctx, &s); err != nil {
		return c, err
	}
	status, err := awaitEchoes(ctx, peer)
	if err != nil {
		return c, err
	}
	c.predicted = time.Duration(s.report.PredictedMilliseconds) * time.Millisecond
	c.stall, c.frozen, c.lost = status.Stall, s.frozen, max(status.Broken, int(mover.migration.Status.Connections.Reset))
	if count == 1 {
		err = c.flood(ctx, peer, idle)
	}
	return c, err
}

// startPeer returns the client, and the Service's address once that answers.
func startPeer(ctx context.Context, lab *cluster.Lab, server *workload.Pod) (peer talk.Remote, address string, err error) {
	node := workload.RouteIn(lab).Client
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: server.Namespace, Name: "client"},
		Spec:       corev1.PodSpec{NodeName: node.Name, Containers: []corev1.Container{{Name: "client", Image: talkerImage}}},
	}
	if err := server.API.Create(ctx, pod); err != nil {
		return peer, "", err
	}
	err = wait.PollUntilContextTimeout(ctx, sampleInterval, time.Minute, true, func(ctx context.Context) (bool, error) {
		if err := server.API.Get(ctx, client.ObjectKeyFromObject(pod), pod); err != nil || pod.Status.PodIP == "" {
			return false, err
		}
		ctx, cancel := context.WithTimeout(ctx, sampleInterval)
		defer cancel()
		service, serviceErr := server.Redis(ctx)
		if serviceErr == nil {
			address, serviceErr = service.RemoteAddr().String(), service.Close()
		}
		control, controlErr := node.DialContext(ctx, "tcp", net.JoinHostPort(pod.Status.PodIP, strconv.Itoa(talk.ControlPort)))
		return controlErr == nil && control.Close() == nil && serviceErr == nil, nil
	})
	return talk.Remote{Dial: node.DialContext, IP: pod.Status.PodIP}, address, err
}

// awaitEchoes waits until every connection has had one more echo, or some have broken. The
// stall is the longest since the call before.
func awaitEchoes(ctx context.Context, peer talk.Remote) (talk.Status, error) {
	first, err := peer.Status(ctx, "busy")
	if err != nil {
		return first, err
	}
	last := first
	err = wait.PollUntilContextTimeout(ctx, sampleInterval, time.Minute, true, func(ctx context.Context) (bool, error) {
		now, err := peer.Status(ctx, "busy")
		now.Stall = max(now.Stall, last.Stall)
		last = now
		return now.Echoed > first.Echoed || now.Broken > 0, err
	})
	return last, err
}

func (c *carried) flood(ctx context.Context, peer talk.Remote, idle talk.Spec) error {
	if err := peer.Close(ctx, "busy"); err != nil {
		return err
	}
	if _, err := peer.Open(ctx, "fresh", idle); err != nil {
		return err
	}
	return c.rates.measure(ctx, peer, floodRounds)
}
