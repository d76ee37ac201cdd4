package harness

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"drover.dev/drover/test/guests/subject/report"
)

// Witness gathers what the guarantees' checkers need to know of one program and
// the pods that carry it, by ways that do not pass through Drover.
type Witness struct {
	*Space
	// hearsBeats is false unless the program is the subject.
	hearsBeats bool

	mu sync.Mutex
	// restarts holds the most container restarts seen in each pod, also in those that are gone.
	restarts  map[types.UID]int32
	instances []string
	heard     map[report.Beat]netip.Addr
	lastHeard time.Time
	// repeated, corrupt and changed describe beats that should never have come.
	repeated, corrupt, changed []string
	// ended counts the times that the test itself ended the program.
	ended int
	// deletedEarly is set by DeleteEarly.
	deletedEarly bool
	// doomed means that the test has taken from the program the only place where it could run.
	doomed bool
	// oldMayRestart is for the case that docs/guarantees.md admits. What then starts must not be heard.
	oldMayRestart bool
	// safeToRestart means that a controller other than a Job has owned one of the pods.
	safeToRestart bool
	// dependent is owned by the first pod that was seen.
	dependent *corev1.ConfigMap
}

// Witness begins to watch. Call it before the pod, or a workload with its spec, is created.
func (s *Space) Witness(pod *corev1.Pod) *Witness {
	s.Helper()
	w := &Witness{Space: s, restarts: map[types.UID]int32{}, heard: map[report.Beat]netip.Addr{}}
	w.followPods()
	if main := &pod.Spec.Containers[0]; main.Image == SubjectImage && len(main.Command) == 0 {
		w.hearsBeats = true
		main.Args = append(main.Args, "--witness="+w.listen().String())
	}
	return w
}

func (w *Witness) followPods() {
	config, err := Lab.RESTConfig()
	require.NoError(w, err)
	clients, err := kubernetes.NewForConfig(config)
	require.NoError(w, err)
	note := func(object any) {
		w.mu.Lock()
		defer w.mu.Unlock()
		pod := object.(*corev1.Pod)
		w.restarts[pod.UID] = max(w.restarts[pod.UID], realRestarts(pod))
		if owner := metav1.GetControllerOf(pod); owner != nil && owner.Kind != "Job" && owner.Kind != "PodMigration" {
			w.safeToRestart = true
		}
		if w.dependent == nil {
			dependent := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
				Namespace: w.Namespace, GenerateName: "owned-", OwnerReferences: []metav1.OwnerReference{OwnerReferenceTo(pod)},
			}}
			if API.Create(w.Context(), dependent) == nil {
				w.dependent = dependent
			}
		}
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(clients.CoreV1().RESTClient(), "pods", w.Namespace, fields.Everything()),
		ObjectType:    &corev1.Pod{},
		Handler:       cache.ResourceEventHandlerFuncs{AddFunc: note, UpdateFunc: func(_, object any) { note(object) }},
	})
	go informer.RunWithContext(w.Context())
}

// realRestarts leaves out containers that the runtime refused to start, as a fence does.
// The kubelet counts those too.
func realRestarts(pod *corev1.Pod) (count int32) {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if end := cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated); status.State.Running != nil || end != nil && end.Reason != "StartError" {
			count += status.RestartCount
		}
	}
	return count
}

// The ports of witnesses.
const firstWitnessPort, witnessPorts = 20000, 1000

// leaveBeatsAlone keeps the nodes from masquerading beats. Drover would carry that flow by way of the pod's first node.
var leaveBeatsAlone = sync.OnceValue(func() (err error) {
	for _, node := range Lab.Nodes {
		_, nodeErr := node.Run(context.Background(), "nft", fmt.Sprintf("add table inet witness; add chain inet witness beats { type filter hook prerouting priority raw; }; "+
			"flush chain inet witness beats; add rule inet witness beats ip daddr %s udp dport %d-%d notrack", Lab.ControlPlane.IPs[0], firstWitnessPort, firstWitnessPort+witnessPorts))
		err = errors.Join(err, nodeErr)
	}
	return err
})

// listen hears beats on the control plane's machine, which no fault cuts off.
func (w *Witness) listen() netip.AddrPort {
	require.NoError(w, leaveBeatsAlone())
	var conn *net.UDPConn
	Eventually(w.T, func() error {
		return Lab.ControlPlane.InNetwork(func() (err error) {
			conn, err = net.ListenUDP("udp4", &net.UDPAddr{IP: Lab.ControlPlane.IPs[0].AsSlice(), Port: firstWitnessPort + rand.IntN(witnessPorts)})
			return err
		})
	})
	context.AfterFunc(w.Context(), func() { _ = conn.Close() })
	go func() {
		datagram := make([]byte, 1024)
		for {
			size, from, err := conn.ReadFromUDPAddrPort(datagram)
			if err != nil {
				return
			}
			var beat report.Beat
			if json.Unmarshal(datagram[:size], &beat) == nil {
				w.hear(beat, from.Addr())
			}
		}
	}()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort()
}

func (w *Witness) hear(beat report.Beat, from netip.Addr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if beat.Corrupt != "" {
		w.corrupt = append(w.corrupt, fmt.Sprintf("in beat %d from %s, %s", beat.Number, from, beat.Corrupt))
	}
	if beat.Changed != "" && w.changed == nil {
		w.changed = append(w.changed, fmt.Sprintf("in beat %d from %s, %s", beat.Number, from, beat.Changed))
	}
	if earlier, again := w.heard[beat]; again {
		w.repeated = append(w.repeated, fmt.Sprintf("beat %d came from %s and from %s", beat.Number, earlier, from))
	}
	if !slices.Contains(w.instances, beat.Instance) {
		w.instances = append(w.instances, beat.Instance)
	}
	w.heard[beat], w.lastHeard = from, time.Now()
}

// AwaitBeat waits until the program is heard to run, after the call.
func (w *Witness) AwaitBeat() {
	w.Helper()
	since := time.Now()
	Eventually(w.T, func() error {
		w.mu.Lock()
		defer w.mu.Unlock()
		return Expect(w.lastHeard.After(since), "the program in %s does not run", w.Namespace)
	})
}

// AllowEnd notes that the test ends the program, so that it may start afresh once more.
func (w *Witness) AllowEnd() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ended++
}

// AllowLoss notes that the test deletes or breaks the one pod that has the program's state.
func (w *Witness) AllowLoss() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.doomed = true
}

// AllowRewind notes that the test has ended the program's first copy, so that a checkpoint may repeat its last beats.
func (w *Witness) AllowRewind() {
	w.mu.Lock()
	defer w.mu.Unlock()
	clear(w.heard)
}

// DeleteEarly deletes the old pod before the controller would have.
func (w *Witness) DeleteEarly(pod *corev1.Pod) {
	w.AllowLoss()
	w.deletedEarly = true
	w.DeletePod(pod.Name)
}
