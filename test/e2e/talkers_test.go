package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/talker/talk"
	. "drover.dev/drover/test/harness"
)

const talkerImage = "lab.local/talker:1"

var loadTalker = sync.OnceValue(func() error { return LoadProgram(context.Background(), talkerImage, "../../hack/talker") })

// talker follows a pod through its moves.
type talker struct {
	*Space
	*corev1.Pod
}

func talkerPod(name string, node *cluster.Machine) *corev1.Pod {
	pod := SubjectPod(name)
	pod.Spec.NodeName, pod.Spec.Containers[0].Image = node.Name, talkerImage
	return pod
}

func startTalkers(s *Space, pods ...*corev1.Pod) (talkers []*talker) {
	s.Helper()
	require.NoError(s, loadTalker())
	for _, pod := range pods {
		s.Create(pod)
	}
	for _, pod := range pods {
		t := &talker{s, Await(s, pod, "running", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodRunning })}
		s.AwaitListener(AddressOf(t.Pod, talk.ControlPort))
		talkers = append(talkers, t)
	}
	return talkers
}

func (t *talker) remote() talk.Remote {
	return talk.Remote{Dial: Node3.DialContext, IP: t.Status.PodIP}
}

// at returns the address of a port in each family.
func (t *talker) at(port int) (addresses []string) {
	for _, ip := range t.Status.PodIPs {
		addresses = append(addresses, net.JoinHostPort(ip.IP, fmt.Sprint(port)))
	}
	return addresses
}

// service returns a Service for the talker, and its address in each family, once all nodes route it.
func (t *talker) service(kind corev1.ServiceType) (service *corev1.Service, addresses []string) {
	t.Helper()
	service = &corev1.Service{ObjectMeta: metav1.ObjectMeta{GenerateName: "talker-"}, Spec: corev1.ServiceSpec{
		Type: kind, Selector: t.Labels, IPFamilyPolicy: new(corev1.IPFamilyPolicyRequireDualStack),
		Ports: []corev1.ServicePort{{Name: "tcp", Port: talk.EchoPort}, {Name: "udp", Port: talk.EchoPort, Protocol: corev1.ProtocolUDP}},
	}}
	t.Create(service)
	for _, ip := range service.Spec.ClusterIPs {
		addresses = append(addresses, net.JoinHostPort(ip, fmt.Sprint(talk.EchoPort)))
	}
	awaitRouted(t.Space, addresses...)
	return service, addresses
}

func awaitRouted(s *Space, addresses ...string) {
	s.Helper()
	for _, node := range Lab.Nodes {
		for _, address := range addresses {
			Eventually(s.T, func() error { return knock(s.Context(), node.DialContext, address) })
		}
	}
}

// knock fails if a connection cannot be opened at once.
func knock(ctx context.Context, dial talk.Dialer, address string) error {
	ctx, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
	defer cancel()
	conn, err := dial(ctx, "tcp", address)
	if err != nil {
		return err
	}
	return conn.Close()
}

// finish waits for a live move of the talker, and returns what became of its connections.
func (t *talker) finish(m *Migration) v1alpha1.ConnectionReport {
	t.Helper()
	m, t.Pod = t.Succeeded(m, v1alpha1.StrategyLive)
	require.EqualValues(t, 1, m.Status.Attempt)
	require.NotNil(t, m.Status.Connections)
	require.Contains(t, m.Status.Message, m.Status.Connections.Summary())
	t.Logf("frozen for %d ms. %s", m.Status.FrozenMilliseconds, m.Status.Message)
	return *m.Status.Connections
}

func (t *talker) moveTo(node *cluster.Machine) v1alpha1.ConnectionReport {
	t.Helper()
	return t.finish(t.Begin(Live(t.Pod, node.Name)))
}

func (t *talker) node() *cluster.Machine {
	node, err := Lab.Node(t.Spec.NodeName)
	require.NoError(t, err)
	return node
}

// namespace returns the path of the pod's network on its node.
func (t *talker) namespace() string {
	t.Helper()
	return On(t.T, t.node(), `
		for namespace in /run/netns/*; do
			if nsenter --net="$namespace" ip -o address 2>/dev/null | grep -qF " $1/"; then exec echo "$namespace"; fi
		done
		exit 1`, t.Status.PodIP)
}

// inNamespace runs a script with the tools of the talker's node, in the pod's network.
func (t *talker) inNamespace(script string) string {
	t.Helper()
	return On(t.T, t.node(), `exec nsenter --net="$1" sh -ec "$2"`, t.namespace(), script)
}

// stream is a connection that is busy in both directions, and checks every byte.
type stream struct {
	name   string
	status func() (talk.Status, error)
	close  func() error
}

func busy(network, address string) talk.Spec {
	if network == "udp" {
		return talk.Spec{Network: network, Address: address, Chunk: 200, Interval: 20 * time.Millisecond}
	}
	return talk.Spec{Network: network, Address: address, Chunk: 10000, Interval: 20 * time.Millisecond}
}

// dial opens a stream from the talker to each address.
func (t *talker) dial(network string, addresses ...string) (streams []stream) {
	t.Helper()
	for _, address := range addresses {
		streams = append(streams, t.open(busy(network, address)))
	}
	return streams
}

func (t *talker) open(spec talk.Spec) stream {
	t.Helper()
	name := fmt.Sprint(t.Labels["app"], "-", spec.Network, "-", spec.Address, "-", time.Now().UnixNano())
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	defer cancel()
	_, err := t.remote().Open(ctx, name, spec)
	require.NoError(t, err)
	return stream{name,
		func() (talk.Status, error) { return t.remote().Status(t.Context(), name) },
		func() error { return t.remote().Close(t.Context(), name) },
	}
}

// dialFrom opens a TCP stream from a machine's own network to each address.
func dialFrom(s *Space, machine *cluster.Machine, addresses ...string) (streams []stream) {
	s.Helper()
	for _, address := range addresses {
		opened, err := talk.Open(s.Context(), machine.DialContext, busy("tcp", address))
		require.NoError(s, err)
		s.Cleanup(opened.Close)
		streams = append(streams, stream{opened.Status().Local + "-tcp-" + address,
			func() (talk.Status, error) { return opened.Status(), nil },
			func() error { opened.Close(); return nil },
		})
	}
	return streams
}

// echoOn runs an echo server in a machine's own network, and returns its address in each family.
func echoOn(s *Space, machine *cluster.Machine) (addresses []string) {
	s.Helper()
	var listener net.Listener
	require.NoError(s, machine.InNetwork(func() (err error) {
		listener, err = net.ListenTCP("tcp", nil)
		return err
	}))
	s.Cleanup(func() { _ = listener.Close() })
	go func() { _ = talk.Serve(listener) }()
	return portOf(machine, netip.MustParseAddrPort(listener.Addr().String()).Port())
}

func portOf(machine *cluster.Machine, port uint16) (addresses []string) {
	for _, ip := range machine.IPs {
		addresses = append(addresses, netip.AddrPortFrom(ip, port).String())
	}
	return addresses
}

// requireFlowing requires every stream to be whole, and to get on.
func requireFlowing(s *Space, streams []stream) {
	s.Helper()
	before := map[string]int64{}
	Eventually(s.T, func() error {
		var stuck, broken []error
		for _, stream := range streams {
			status, err := stream.status()
			require.NoError(s, err)
			if status.Broken > 0 {
				broken = append(broken, fmt.Errorf("%s from %s: %s", stream.name, status.Local, status.Error))
			}
			if _, seen := before[stream.name]; !seen {
				before[stream.name] = status.Echoed
			}
			stuck = append(stuck, Expect(status.Echoed > before[stream.name], "%s from %s is stuck", stream.name, status.Local))
		}
		require.NoError(s, errors.Join(broken...))
		return errors.Join(stuck...)
	})
}

// requireBroken requires every stream to end with that error.
func requireBroken(s *Space, streams []stream, cause error) {
	s.Helper()
	for _, stream := range streams {
		var status talk.Status
		Eventually(s.T, func() (err error) {
			status, err = stream.status()
			return errors.Join(err, Expect(status.Broken > 0, "%s is not broken", stream.name))
		})
		// If the writer is the one to get the error, the reader sees the end of the stream.
		require.Regexp(s, cause.Error()+"|EOF|broken pipe", status.Error, stream.name)
	}
}

// firewall gives machines an nftables table for as long as the test lasts.
func firewall(s *Space, rules string, machines ...*cluster.Machine) {
	s.Helper()
	for _, machine := range machines {
		On(s.T, machine, `nft "table inet $1 { $2 }"`, s.Namespace, rules+"\n")
		s.Cleanup(func() { On(s.T, machine, `nft delete table inet "$1"`, s.Namespace) })
	}
}
